const AT_ONCE = 4;  // charts; the others follow one by one, so that the page can be read and scrolled meanwhile
const waiting = [];

function plot(place, chart) {
  const {data, xaxis, yaxis} = structuredClone(chart);
  const axis = {gridcolor: "#e9edf0", zerolinecolor: "#c5ccd3", automargin: true};
  Plotly.newPlot(place, data, {
    xaxis: {...axis, ...xaxis}, yaxis: {...axis, ...yaxis}, showlegend: data.some(trace => trace.showlegend),
    font: {family: "system-ui, sans-serif", size: 12, color: "#39424b"}, hoverlabel: {namelength: -1},
    margin: {l: 50, r: 10, t: 30, b: 40}, legend: {orientation: "h", x: 0, y: 1.02, yanchor: "bottom", maxheight: 400},
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",  // a finger scrolls the page
  }, {responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]], toImageButtonOptions: {format: "svg"}});
  const legend = Number(place.querySelector(".legend .bg")?.getAttribute("height"));
  if (legend > 60) {  // a tall legend gets room of its own
    place.style.height = `${place.clientHeight + legend - 30}px`;
    Plotly.Plots.resize(place);
  }
}

function plotWaiting(count = AT_ONCE) {
  for (const [place, chart] of waiting.splice(0, count)) if (place.isConnected) plot(place, chart);
  if (waiting.length) setTimeout(plotWaiting, 0, 1);
}

// Makes the figures of one set of charts, and returns what there is to plot.
function figures(holder, choice = 0) {
  const chosen = charts[holder.id][choice];
  holder.querySelectorAll(".plot").forEach(place => Plotly.purge(place));
  holder.dataset.count = chosen.length % 3 ? Math.min(chosen.length, 2) : 3;
  holder.innerHTML = '<figure><figcaption></figcaption><div class="plot"></div><small></small></figure>'.repeat(chosen.length);
  return chosen.map((chart, number) => {
    const [title, place, caption] = holder.children[number].children;
    title.textContent = chart.title;
    caption.textContent = chart.caption;
    return [place, chart];
  });
}

// A chart in a closed panel waits until that is opened, so that a large sweep loads quickly.
function drawShown() {
  const shown = [...document.querySelectorAll(".charts:empty")].filter(holder => !holder.closest("details:not([open])"));
  waiting.unshift(...shown.flatMap(holder => figures(holder)));
  if (shown.length) plotWaiting();
}

function openPanel(anchor) {
  let panel = document.getElementById(anchor.slice(1))?.closest(".panel");
  for (; panel; panel = panel.parentElement.closest(".panel")) panel.open = true;
}

for (const menu of document.querySelectorAll("select")) {
  menu.onchange = () => figures(document.getElementById(menu.dataset.for), menu.selectedIndex).forEach(pair => plot(...pair));
}
for (const button of document.querySelectorAll(".shortened > button")) {
  button.onclick = () => button.parentElement.classList.remove("shortened");
}
document.addEventListener("click", event => event.target.hash && openPanel(event.target.hash));
document.addEventListener("toggle", drawShown, true);
openPanel(location.hash);
drawShown();
