"""The default white-box verdict against AutoAttack on undefended networks that are trained until they fit their data.

Such a network is flat near its images, so an attack that gives up early overrates it.
"""

import common
import peers

import robustnets as rn

NETWORKS = {  # how each is trained on 20,000 images, and an eps that leaves some accuracy
    "cnn": ({"epochs": 25, "label_smoothing": 0, "shift": 1}, 1 / 255),
    "vgg16": ({"epochs": 30, "width": 0.125, "batch_size": 256, "shift": 2, "seed": 1}, 1 / 255),
}


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--images", type=int, default=300)
    options = parser.parse_args()
    device = common.start(options)
    data = rn.load_dataset("cifar10").with_train_images(20_000)
    test = data.test[: options.images]
    images, labels = test.images.to(device) / 255, test.labels.to(device)
    common.heading("model", "eps", "clean", "ours", "AutoAttack", "gradients an image")
    for name, (changes, eps) in NETWORKS.items():
        shared = {"recipe": "long", "lr": 0.2, "cutout": 0, "replicates": "seed", "count": 1}
        (file,) = rn.train(name, data, out=options.out, device=options.device, **shared, **changes)
        model = rn.load_model(file).to(device).requires_grad_(False)
        verdict = rn.evaluate(model, images, labels, eps, threats=["whitebox"])
        theirs = rn.score(model, peers.attack("AutoAttack standard", model, images, labels, "linf", eps), labels)
        figures = (f"{found.value:.1%}" for found in (verdict.clean, verdict.robust, theirs))
        common.row(name, f"{255 * eps:g}/255", *figures, round(verdict.gradients / len(images)))


if __name__ == "__main__":
    main()
