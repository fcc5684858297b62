import http.server
import io
import pickle
import threading
from dataclasses import replace

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn

import robustnets as rn
from robustnets.data import mnist, published
from robustnets.data.cache import cache_folder
from robustnets.data.cifar import CIFAR10, CIFAR100
from robustnets.data.dataset import Dataset, Split
from robustnets.data.matching import matched
from robustnets.data.settings import ImageSettings

TINY = replace(CIFAR10, sizes=(20, 10))
PIXELS = np.random.RandomState(0).randint(256, size=(30, 32, 32, 3), dtype=np.uint8)


def load_published(source, root):
    return published.load_published(source, ImageSettings(root=root))


def write_shard(path, rows, label="label"):
    def png(image):
        buffer = io.BytesIO()
        Image.fromarray(image).save(buffer, "png")
        return {"bytes": buffer.getvalue(), "path": None}

    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(
        pyarrow.table({"img": [png(PIXELS[i]) for i in rows], label: [i % 10 for i in rows]}), path
    )


@pytest.fixture
def shards(tmp_path):
    write_shard(tmp_path / "train-00000-of-00002.parquet", range(10))
    write_shard(tmp_path / "train-00001-of-00002.parquet", range(10, 20))
    write_shard(tmp_path / "test-00000-of-00001.parquet", range(20, 30))
    return tmp_path


def assert_is_tiny(data):
    assert np.array_equal(torch.cat([data.train.images, data.test.images]), PIXELS.transpose(0, 3, 1, 2))
    assert data.train.labels.tolist() == list(range(10)) * 2


def test_cifar10_has_its_published_check_values(cifar_root):
    data = rn.load_dataset("cifar10", root=cifar_root)
    assert (data.train.images.shape, data.train.images.dtype) == ((50_000, 3, 32, 32), torch.uint8)
    assert [split.images.numpy().sum(dtype=np.int64) for split in (data.train, data.test)] == [18540682003, 3733375634]
    assert data.train.channel_moments[0] == [0.4914, 0.4822, 0.4465]
    assert data.test.labels.bincount().tolist() == [1000] * 10


def test_shards_are_decoded_once(shards, monkeypatch):
    assert_is_tiny(load_published(TINY, shards))
    monkeypatch.setattr(published, "read_shards", None)
    assert_is_tiny(load_published(TINY, shards))


def test_a_damaged_cache_is_decoded_again(shards):
    load_published(TINY, shards)
    newest = max(cache_folder().glob("cifar10-*"), key=lambda file: file.stat().st_mtime_ns)
    newest.write_bytes(newest.read_bytes()[:-100] + bytes(100))
    assert_is_tiny(load_published(TINY, shards))


def test_a_replaced_shard_is_noticed(shards):
    load_published(TINY, shards)
    write_shard(shards / "test-00000-of-00001.parquet", range(10))
    assert np.array_equal(load_published(TINY, shards).test.images[0], PIXELS[0].transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: shard.unlink(), "lacks train-00001-of-00002"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:9000]), "train-00001-of-00002.parquet is truncated"),
        (lambda shard: write_shard(shard, range(5)), "15 training"),
        (lambda shard: write_shard(shard, range(10), "fine_label"), "needs the columns img and label"),
    ],
)
def test_incomplete_data_is_refused(shards, damage, message):
    damage(shards / "train-00001-of-00002.parquet")
    with pytest.raises(rn.InputError, match=message):
        load_published(TINY, shards)


def test_a_torchvision_folder_loads_from_itself_or_its_parent(tmp_path, monkeypatch):
    folder = tmp_path / "cifar-10-batches-py"
    folder.mkdir()
    for name, rows in (("data_batch_1", range(20)), ("test_batch", range(20, 30))):
        batch = {"data": PIXELS[rows].transpose(0, 3, 1, 2).reshape(-1, 3072), "labels": [i % 10 for i in rows]}
        (folder / name).write_bytes(pickle.dumps(batch))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": CIFAR10.classes}))
    with pytest.raises(rn.InputError, match="incomplete or damaged"):
        load_published(TINY, tmp_path)

    stock, md5 = (torchvision.datasets.CIFAR10, lambda name: torchvision.datasets.utils.calculate_md5(folder / name))
    monkeypatch.setattr(stock, "train_list", [["data_batch_1", md5("data_batch_1")]])
    monkeypatch.setattr(stock, "test_list", [["test_batch", md5("test_batch")]])
    monkeypatch.setitem(stock.meta, "md5", md5("batches.meta"))
    assert_is_tiny(load_published(TINY, tmp_path))
    assert_is_tiny(load_published(TINY, folder))


def test_mnist_comes_at_the_shape_that_the_network_takes(tmp_path, monkeypatch):
    raw = tmp_path / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for part, count in (("train", 20), ("t10k", 10)):
        header = np.array([2051, count, 28, 28], ">i4").tobytes()
        (raw / f"{part}-images-idx3-ubyte").write_bytes(header + np.repeat(np.arange(count, dtype="u1"), 784).tobytes())
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(
            np.array([2049, count], ">i4").tobytes() + bytes(range(10)) * (count // 10)
        )
    monkeypatch.setattr(mnist, "MNIST", replace(mnist.MNIST, sizes=(20, 10)))
    data = rn.load_dataset("mnist", tmp_path)
    assert torch.equal(data.train.images[7], torch.full((3, 32, 32), 7, dtype=torch.uint8))
    assert not data.mirror
    for shape in ((3, 32, 32), (1, 28, 28)):
        network = nn.Sequential(nn.Flatten(), nn.Linear(np.prod(shape), 10))
        assert torch.equal(matched(data, network, trained=True).test.images[7], torch.full(shape, 7, dtype=torch.uint8))
    with pytest.raises(rn.InputError, match=r"cannot take mnist's images .*data\.channels and data\.size"):
        matched(data, nn.Linear(5, 10), trained=True)


@pytest.mark.parametrize("folder", ["mnist", "MNIST"])  # a disk that ignores case answers to both
def test_the_hubs_mnist_is_not_taken_for_torchvisions(tmp_path, folder):
    write_shard(tmp_path / folder / "train-00000-of-00001.parquet", range(20))
    write_shard(tmp_path / folder / "test-00000-of-00001.parquet", range(20, 30))
    for root in (tmp_path, tmp_path / folder):
        assert_is_tiny(load_published(replace(mnist.MNIST, sizes=(20, 10)), root))


def test_cifar100_takes_the_fine_labels(tmp_path):
    write_shard(tmp_path / "cifar100" / "train-00000-of-00001.parquet", range(20), "fine_label")
    write_shard(tmp_path / "cifar100" / "test-00000-of-00001.parquet", range(20, 30), "fine_label")
    assert_is_tiny(load_published(replace(CIFAR100, sizes=(20, 10), classes=CIFAR10.classes), tmp_path))


def test_a_failed_download_says_how_to_point_at_a_copy(monkeypatch):
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "url", f"http://127.0.0.1:{server.server_port}/cifar.tar.gz")
    monkeypatch.delenv("ROBUSTNETS_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(rn.InputError, match=r"could not download cifar10 .*501.*\n.*data.root"):
        load_published(CIFAR10, None)
    server.shutdown()


def test_verdicts_and_tuning_share_no_image(digits):
    assert torch.equal(torch.cat([digits.for_verdicts.images, digits.for_tuning.images]), digits.test.images)
    assert len(digits.for_verdicts) == 300


def test_a_users_arrays_become_a_data_set():
    images = PIXELS.transpose(0, 3, 1, 2)
    data = Dataset("mine", Split(images[:20] / 255, [0, 2] * 10), Split(images[20:].astype(int), np.ones(10)))
    assert np.array_equal(torch.cat([data.train.images, data.test.images]), images)
    assert (data.classes, data.test.labels.dtype) == (("0", "1", "2"), torch.int64)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Split(PIXELS, range(30)), "permute"),
        (lambda: Split(PIXELS[..., 0], range(30)), "add the channel"),
        (lambda: Split(torch.randn(2, 3, 8, 8), [0, 1]), "no normalisation"),
        (lambda: Split(torch.rand(2, 3, 8, 8), [0]), "as many labels"),
        (lambda: Split(torch.rand(2, 3, 8, 8), [-1, 1]), "class numbers"),
        (lambda: Split(torch.rand(2, 3, 8, 8), ["cat", "dog"]), "labels must be numbers"),
        (lambda: Dataset("d", (PIXELS, range(30)), None), "each split being Split"),
        (lambda: Dataset("d", *(Split(torch.rand(2, 3, side, side), [0, 1]) for side in (8, 9))), "of shape"),
        (lambda: Dataset("d", *[Split(torch.rand(2, 3, 8, 8), [0, 2])] * 2, ["a", "b"]), "each label up to 2"),
    ],
)
def test_a_wrong_data_set_is_refused(make, message):
    with pytest.raises(rn.InputError, match=message):
        make()


def test_training_leaves_out_pictures_that_the_test_set_holds():
    whole = Split(PIXELS.transpose(0, 3, 1, 2), [0, 1] * 15)
    with pytest.warns(UserWarning, match="3 training images are in the test set"):
        data = Dataset("leaky", whole[:23], whole[20:]).with_train_images(None)
    assert torch.equal(data.train.images, whole.images[:20]) and len(data.test) == 10
