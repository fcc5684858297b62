function draw(holder, choice = 0) {
  const chosen = charts[holder.id][choice];
  holder.querySelectorAll(".plot").forEach(plot => Plotly.purge(plot));
  holder.dataset.count = chosen.length % 3 ? Math.min(chosen.length, 2) : 3;
  holder.innerHTML = '<figure><figcaption></figcaption><div class="plot"></div><small></small></figure>'.repeat(chosen.length);
  chosen.forEach((chart, place) => {
    const [title, plot, caption] = holder.children[place].children;
    const {data, xaxis, yaxis} = structuredClone(chart);
    const axis = {gridcolor: "#e9edf0", zerolinecolor: "#c5ccd3", automargin: true};
    const named = data.filter(trace => trace.showlegend).length;
    title.textContent = chart.title;
    caption.textContent = chart.caption;
    Plotly.newPlot(plot, data, {
      xaxis: {...axis, ...xaxis}, yaxis: {...axis, ...yaxis}, showlegend: named > 0,
      font: {family: "system-ui, sans-serif", size: 12, color: "#39424b"}, hoverlabel: {namelength: -1},
      margin: {l: 50, r: 10, t: 30, b: 40}, legend: {orientation: "h", x: 0, y: 1.02, yanchor: "bottom", maxheight: 400},
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",  // a finger scrolls the page
    }, {responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]], toImageButtonOptions: {format: "svg"}});
    const legend = plot.querySelector(".legend .bg")?.getAttribute("height") ?? 0;
    if (legend > 60) {  // a tall legend gets room of its own
      plot.style.height = `${plot.clientHeight + Number(legend) - 30}px`;
      Plotly.Plots.resize(plot);
    }
  });
}

// A chart in a closed panel waits until that is opened, so that a large sweep loads quickly.
function drawShown() {
  for (const holder of document.querySelectorAll(".charts:empty")) {
    if (!holder.closest("details:not([open])")) draw(holder);
  }
}

function openPanel(anchor) {
  const panel = document.getElementById(anchor.slice(1));
  if (panel?.matches(".panel")) panel.open = true;
}

for (const menu of document.querySelectorAll("select")) {
  menu.onchange = () => draw(document.getElementById(menu.dataset.for), menu.selectedIndex);
}
for (const button of document.querySelectorAll(".shortened > button")) {
  button.onclick = () => button.parentElement.classList.remove("shortened");
}
document.addEventListener("click", event => event.target.hash && openPanel(event.target.hash));
document.addEventListener("toggle", drawShown, true);
openPanel(location.hash);
drawShown();
