import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import robustnets as rn
from robustnets.data import seen
from robustnets.data.matching import matched
from robustnets.storage.records import Record


def put(folder, numbers):
    """Each picture is a flat grey of its own number."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        Image.new("L", (8, 8), number).save(folder / f"{number}.png")


def labels_of(split):
    return dict(zip(split.images[:, 0, 0, 0].tolist(), split.labels.tolist(), strict=True))


def load(root, **settings):
    return rn.load_dataset("folder", root, **settings)


def scoring(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, classes))


def test_a_folder_as_people_have_it(tmp_path):
    pictures = {
        "train/cat/a.PNG": Image.new("RGBA", (40, 40), (255, 0, 0, 0)),
        "train/cat/more/b.Jpeg": Image.new("L", (64, 48), 255),
        "train/dog/c.png": Image.new("I;16", (9, 9), 100 * 256),
        "train/dog/d.gif": Image.new("RGB", (32, 32), (100, 100, 100)),
        "train/.ipynb_checkpoints/e.png": Image.new("RGB", (32, 32)),
        "Val/dog/f.bmp": Image.new("RGB", (32, 32), (1, 2, 3)),
    }
    for name, picture in pictures.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(tmp_path / name)
    for stray in ("train/.DS_Store", "train/cat/._a.PNG", "train/dog/Thumbs.db", "train/notes.txt"):
        (tmp_path / stray).write_text("not a picture")
    (tmp_path / "train/cat/loop").symlink_to(tmp_path / "train/cat")
    data = load(tmp_path)
    assert (data.classes, len(data.train)) == (("cat", "dog"), 4)
    assert [data.train.images[data.train.labels == label].unique().tolist() for label in (0, 1)] == [[255], [100]]
    assert (data.test.labels.tolist(), data.test.images[0, :, 0, 0].tolist()) == ([1], [1, 2, 3])

    (tmp_path / "train/dog/broken.jpg").write_text("not a picture")
    with pytest.raises(rn.InputError, match=r"broken\.jpg cannot be read"):
        load(tmp_path)


def test_an_image_keeps_its_split_and_its_half(tmp_path):
    def places(**settings):
        data = load(tmp_path, **settings)
        parts = {"train": data.train, "verdicts": data.for_verdicts, "tuning": data.for_tuning}
        return {number: (part, label) for part, split in parts.items() for number, label in labels_of(split).items()}

    put(tmp_path / "a", range(100))
    put(tmp_path / "b", range(100, 200))
    before = places()
    assert sorted(before) == list(range(200)) and 140 < sum(part == "train" for part, _ in before.values()) < 180
    put(tmp_path / "a", range(200, 230))
    for number in range(10):
        (tmp_path / "a" / f"{number}.png").unlink()
        (tmp_path / "b" / f"{100 + number}.png").rename(tmp_path / "b" / f"z{number}.png")
        Image.open(tmp_path / "b" / f"{150 + number}.png").save(tmp_path / "b" / f"copy {number}.bmp")
    for after in (places(), places(size=8, channels=1)):
        assert all(after[number] == before[number] for number in range(10, 200))


def test_numbered_folders_have_their_numbers(tmp_path):
    for number in (0, 1, 2, 5, 10, 11):
        put(tmp_path / "val" / f"{number:02}" if number == 5 else tmp_path / "val" / str(number), [number])
    put(tmp_path / "val" / "12", [])
    data = load(tmp_path)
    assert labels_of(data.test) == {number: number for number in (0, 1, 2, 5, 10, 11)} and len(data.classes) == 13


def test_a_checkpoint_that_sorted_numbered_folders_as_text_is_noticed(tmp_path):
    class Reader(nn.Module):
        def forward(self, images):
            return -(255 * images[:, 0, 0, :1] - torch.tensor(order)).abs()

    for number in range(12):
        put(tmp_path / "val" / str(number), [number])
    order = list(range(12))
    assert labels_of(matched(load(tmp_path), Reader(), trained=True).test)[10] == 10
    order.sort(key=str)
    with pytest.raises(rn.InputError, match=r"data\.classes=\[0,1,10,11,2,"):
        matched(load(tmp_path), Reader(), trained=True)
    assert labels_of(matched(load(tmp_path, classes=order), Reader(), trained=True).test)[10] == 2


def test_an_emptied_class_moves_no_label_and_a_renamed_link_does(tmp_path):
    for number, name in enumerate(("ant", "bee", "cat")):
        put(tmp_path / "store" / name, [number] * (name != "bee"))
        (tmp_path / "val").mkdir(exist_ok=True)
        (tmp_path / "val" / name).symlink_to(tmp_path / "store" / name)
    assert labels_of(load(tmp_path / "val").test) == {0: 0, 2: 2}
    (tmp_path / "val" / "ant").rename(tmp_path / "val" / "bug")
    assert labels_of(load(tmp_path / "val").test) == {0: 1, 2: 2}


@pytest.mark.parametrize(
    ("train", "test", "spare"),
    [
        ("Training", "Testing", None),
        ("seg_train/seg_train", "seg_test/seg_test", "seg_pred/seg_pred"),
        ("train", "eval", None),
        ("archive/data/train", "archive/data/test", None),
        ("TrainSet", "hold-out", None),
        ("train2017", "val2017", None),
        ("train", "test", "val/cat"),
        ("train", "valid", "test"),  # a competition's test images have no labels
    ],
)
def test_splits_go_by_any_usual_name(tmp_path, train, test, spare):
    for first, split in ((0, train), (2, test)):
        put(tmp_path / split / "cat", [first])
        put(tmp_path / split / "dog", [first + 1])
    if spare:
        put(tmp_path / spare, [9])
    data = load(tmp_path)
    assert (data.classes, labels_of(data.train), labels_of(data.test)) == (("cat", "dog"), {0: 0, 1: 1}, {2: 0, 3: 1})


@pytest.mark.parametrize(("train", "test"), [("lernen", "probe"), ("train", "probe"), ("train_a", "train_b")])
def test_unclear_splits_are_named_with_the_setting(tmp_path, train, test):
    for first, split in ((0, train), (2, test)):
        put(tmp_path / split / "cat", [first])
        put(tmp_path / split / "dog", [first + 1])
    with pytest.raises(rn.InputError, match=rf"(?=.*{train}/)(?=.*{test}/).*data\.train_folder"):
        load(tmp_path)
    assert labels_of(load(tmp_path, train_folder=train, test_folder=test).test) == {2: 0, 3: 1}


def test_a_class_may_be_called_train(tmp_path):
    for number, name in enumerate(("car", "train", "valid")):
        put(tmp_path / name, [number])
    assert load(tmp_path).classes == ("car", "train", "valid")


@pytest.mark.parametrize("root", [".", "val"])
def test_all_of_a_lone_test_folder_can_be_judged(tmp_path, root):
    put(tmp_path / "val" / "a", range(10))
    put(tmp_path / "val" / "b", range(10, 20))
    data = load(tmp_path / root)
    assert len(data.for_verdicts) == len(data.to_judge(20, tuned=True)) == 20
    with pytest.raises(rn.InputError, match="0 training images"):
        data.require_training()


GREYS = np.arange(1024).reshape(32, 32) // 4


@pytest.mark.parametrize(
    ("values", "ending", "white"),
    [
        ((GREYS / 255).astype("f4"), "tif", None),
        (GREYS.astype("f4"), "tif", None),
        (GREYS.astype("i4"), "tif", None),
        (GREYS.astype("u2"), "png", None),
        ((GREYS * 257).astype("u2"), "png", None),
        ((GREYS * 257).astype(">u2"), "tif", None),
        ((GREYS * 4095 / 255).round().astype("u2"), "png", 4095),
        ((GREYS * 16383 / 255).round().astype("u2"), "png", 16383),
        ((GREYS * 1023 / 255).round().astype("u2"), "tif", 1023),
        ((GREYS * 4000).astype("i4"), "tif", 255 * 4000),
        ((GREYS / 100).astype("f4"), "tif", 2.55),
    ],
)
def test_any_depth_gives_the_picture_or_names_the_file(tmp_path, values, ending, white):
    put(tmp_path / "test" / "a", [])
    put(tmp_path / "test" / "b", [])
    Image.fromarray(values).save(tmp_path / "test" / "a" / f"deep.{ending}")
    if white:
        with pytest.raises(rn.InputError, match=r"deep\..* its mode is (I|F|16-bit).*data\.white"):
            load(tmp_path)
    assert np.array_equal(load(tmp_path, white=white).test.images[0, 1], GREYS)


def test_a_dark_picture_among_bright_ones_has_16_bits(tmp_path):
    for name, values in (("a", GREYS * 257), ("b", GREYS // 8 * 257)):
        put(tmp_path / "test" / name, [])
        Image.fromarray(values.astype("u2")).save(tmp_path / "test" / name / "deep.png")
    assert sorted(load(tmp_path).test.images.flatten(1).amax(1).tolist()) == [31, 255]


def test_a_network_of_ours_gets_labels_by_the_names_it_knows(tmp_path):
    for number, name in enumerate(("bee", "cat", "dog")):
        put(tmp_path / "val" / name, [number])
    ours, foreign = scoring(3), scoring(3)
    seen.note(ours, seen.provenance(load(tmp_path)))
    shutil.rmtree(tmp_path / "val" / "bee")
    data = load(tmp_path)
    assert labels_of(matched(data, ours, trained=True).test) == {1: 1, 2: 2}
    with pytest.raises(rn.InputError, match=r"cat is class 0 in .* class 1 to the network"):
        seen.refuse_seen(ours, data.test.images, data.test.labels)
    with pytest.raises(rn.InputError, match=r"scores 3 classes, and .* has 2: set data\.classes"):
        matched(data, foreign, trained=True)
    assert labels_of(matched(load(tmp_path, classes=["bee", "cat", "dog"]), foreign, trained=True).test) == {1: 1, 2: 2}

    put(tmp_path / "val" / "ant", [7])
    with pytest.raises(rn.InputError, match="has the class ant, and the network knows bee, cat, dog"):
        matched(load(tmp_path), ours, trained=True)
    assert labels_of(matched(load(tmp_path, classes=["cat", "dog"]), ours, trained=True).test) == {1: 1, 2: 2}


# What release 0.2 made of the two folders below.
OLD_HASHES = (
    "ebc10de3fcbdedfaee1733ab99307f2f034069bae1a76acaf5ba32e7b38265eb",
    "355081bbdadf96e4567ce57cfe82183c5f51f32144bd5c25ea1f9dac6d4e409b",
)
OLD_HELD_OUT = [5, 12, 18, 19, 20, 22, 25, 28]
OLD_SPLIT_HASHES = (
    "8c6738187f098396526d44e5577fb754c5e2cc27f354baaa3e58085c5163e3f2",
    "06e47cb9ed9b047ec1da43925c78b26b2c83c10f9783a44fbcab6be9d81c5cc2",
)


def from_release_0_2(name, hashes):
    network = scoring(2)
    seen.mark(
        network, Record("replicate", {}, {"data": {"name": name}}, dict(zip(("train", "test"), hashes, strict=True)))
    )
    return network


def test_an_unsplit_folder_that_release_0_2_trained_on(tmp_path):
    put(tmp_path / "pics" / "a", range(20))
    put(tmp_path / "pics" / "b", range(20, 40))
    network = from_release_0_2("pics", OLD_HASHES)
    data = load(tmp_path / "pics")
    images = torch.cat([data.train.images, data.test.images])
    assert sorted(images[~seen.was_seen(network, images), 0, 0, 0].tolist()) == OLD_HELD_OUT
    with pytest.raises(rn.InputError, match=r"was trained on \d+ of these .*0\.2 split"):
        seen.refuse_seen(network, data.test.images)
    put(tmp_path / "pics" / "a", [99])
    with pytest.raises(rn.InputError, match=r"0\.2 trained this network on the folder pics .* train it again"):
        seen.refuse_seen(network, load(tmp_path / "pics").test.images)


def test_a_split_folder_that_release_0_2_trained_on_stays_usable(tmp_path):
    for first, split in ((50, "train"), (60, "test")):
        put(tmp_path / split / "2", range(first, first + 5))
        put(tmp_path / split / "10", range(first + 5, first + 10))
    network = from_release_0_2(tmp_path.name, OLD_SPLIT_HASHES)
    assert seen.was_seen(network, load(tmp_path).train.images).all()
    put(tmp_path / "train" / "2", [98])
    test = matched(load(tmp_path), network, trained=True).test
    assert not seen.was_seen(network, test.images).any()
    assert labels_of(test) == {number: int(number < 65) for number in range(60, 70)}  # it sorted 10 before 2


def test_digits_that_release_0_2_trained_on(digits):
    network = from_release_0_2("digits", (digits.train.digest, digits.test.digest))
    assert seen.was_seen(network, digits.train.images / 255).all()
    assert not seen.was_seen(network, digits.test.images).any()


def test_a_replicate_is_never_judged_on_its_training_images(cli, digits, tmp_path):
    def save(root, split, first=0):
        for number, (image, label) in enumerate(zip(split.images, split.labels.tolist(), strict=True), first):
            (tmp_path / root / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0].numpy()).save(tmp_path / root / str(label) / f"{number}.png")

    save("pics", digits.train[:300])
    data = load("pics")
    (file,) = rn.train("cnn", data, replicates="seed", count=1, width=0.25, epochs=5, batch_size=32, progress=False)
    command = f"evaluate checkpoint={file} data=folder attack=whitebox attack.images=10"
    save("pics", digits.test[:1], 300)
    assert "robust" in cli(f"{command} data.root=pics")
    save("leaked/val", data.train[:30])
    assert "was trained on 30 of these 30 images" in cli(f"{command} data.root=leaked", status=2)


def test_nor_inside_a_wrapper_or_a_saved_defense(base, laws, digits, tmp_path):
    rn.save_defense(rn.RandomEnsemble(base, laws), tmp_path / "defense.safetensors")
    for model in (nn.Sequential(nn.Identity(), base), rn.load_model(tmp_path / "defense.safetensors")):
        with pytest.raises(rn.InputError, match="was trained on 1 of these 5 images"):
            rn.evaluate(model, torch.cat([digits.test.images[:4], digits.train.images[:1]]) / 255, [0] * 5)


@pytest.mark.parametrize(("trained", "judged"), [(32, 40), (16, 32), (16, 24)])
def test_nor_at_another_size(tmp_path, trained, judged):
    for name, numbers in (("a", range(20)), ("b", range(20, 40))):
        put(tmp_path / name, numbers)
    network, data = nn.Identity(), load(tmp_path, size=trained)
    seen.note(network, seen.provenance(data))
    everything = load(tmp_path, size=judged, test_folder=".").test
    assert set(labels_of(everything[seen.was_seen(network, everything.images)])) == set(labels_of(data.train))
