import gzip
import io
import itertools
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from reading import examples_of, read
from scipy import sparse

from privkernels.data import datasets, pictures, spill
from privkernels.data.arrays import from_arrays
from privkernels.data.augment import shift_and_flip

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(256, size=(6, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(6) % 3


def given(dataset, where):
    return examples_of(datasets.given(dataset, where))


@pytest.mark.parametrize("x", [IMAGES, IMAGES.transpose(0, 2, 3, 1), IMAGES.astype(np.int64)])
def test_npz_with_channels_first_or_last(tmp_path, x):
    np.savez(
        tmp_path / "a.npz",
        X_train=x,
        y_train=LABELS[:, None],
        x_test=x[:2],
        y_test=1.0 * LABELS[:2],
    )
    train, test = read(tmp_path / "a.npz")
    np.testing.assert_array_equal(train.x, IMAGES, strict=True)
    assert (train.y.tolist(), test.y.tolist()) == (LABELS.tolist(), [0, 1])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"images": IMAGES}, "must hold x and y"),
        ({"x": IMAGES, "y": LABELS[:5]}, "one label per example"),
        ({"x": np.array([[1.0], [np.nan]]), "y": [0, 1]}, "row 1"),
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "pickled"),
        ({"x": IMAGES, "y": LABELS, "x_test": IMAGES}, "y_test"),
    ],
)
def test_bad_npz(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match=cause):
        read(tmp_path / "a.npz")


def test_a_header_that_claims_terabytes(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**6)}
    )
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(ValueError, match="claims"):
        read(tmp_path / "a.npz")


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)])
def test_idx_folder(tmp_path, suffix, pack):
    def write(name, array, cut=0):
        content = (
            bytes([0, 0, 8, array.ndim])
            + np.array(array.shape, ">i4").tobytes()
            + array.astype("u1").tobytes()
        )
        (tmp_path / f"{name}-idx{array.ndim}-ubyte{suffix}").write_bytes(
            pack(content[: len(content) - cut])
        )

    for part, count in (("train", 6), ("t10k", 2)):
        write(f"{part}-images", IMAGES[:count, 0])
        write(f"{part}-labels", LABELS[:count])
    train, test = read(tmp_path)
    np.testing.assert_array_equal(train.x, IMAGES[:, :1])
    assert test.y.tolist() == [0, 1]
    write("train-images", IMAGES[:, 0], cut=1)
    with pytest.raises(ValueError, match="damaged"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("names", "coarse"), [(("data_batch_1", "test_batch"), 0), (("train", "test"), 1)]
)
def test_cifar_folder(tmp_path, names, coarse):
    records = np.hstack([np.full((6, coarse), 19), LABELS[:, None], IMAGES.reshape(6, -1)]).astype(
        "u1"
    )
    for name in names:
        records.tofile(tmp_path / f"{name}.bin")
    for part in read(tmp_path):
        np.testing.assert_array_equal(part.x, IMAGES)
        assert part.y.tolist() == LABELS.tolist()


def test_image_folder(tmp_path):
    for name in ("cat", "dog", ".ipynb_checkpoints"):
        (tmp_path / name).mkdir()
    Image.new("L", (30, 20), 77).save(tmp_path / "cat" / "a.PNG")
    Image.new("RGBA", (5, 5), (0, 0, 0, 0)).save(tmp_path / "cat" / "b.png")
    Image.new("I;16", (8, 8), 0x4000).save(tmp_path / "cat" / "c.png")
    turned, exif = Image.new("RGB", (8, 8)), Image.Exif()
    turned.putpixel((0, 0), (255, 0, 0))
    exif[0x0112] = 3
    turned.save(tmp_path / "dog" / "d.png", exif=exif)
    for stray in ("dog/notes.txt", "dog/._d.png", "README"):
        (tmp_path / stray).write_text("no image")
    train, _ = read(tmp_path)
    assert (train.classes, train.y.tolist()) == (["cat", "dog"], [0, 0, 0, 1])
    assert train.x[:, :, 7, 7].tolist() == [[77] * 3, [255] * 3, [64] * 3, [255, 0, 0]]
    (tmp_path / "dog" / "e.jpg").write_text("broken")
    with pytest.raises(ValueError, match=r"e\.jpg"):
        read(tmp_path)
    for number in range(9):
        turned.save(tmp_path / "dog" / f"{number}.png")
    assert [problem.place[-5:] for problem in read(tmp_path)[0].problems] == ["e.jpg"]


@pytest.mark.parametrize(
    ("layout", "tested"),
    [
        ("{}", 0),
        ("archive/pets/{}", 0),
        ("Training/{} Testing/{}", 2),
        ("pets/seg_train/seg_train/{} pets/seg_test/seg_test/{}", 2),
        ("train/{} valid/{}", 2),
        ("{} {}/thumbnails {}/@eaDir .thumbs", 0),
    ],
)
def test_only_class_folders_are_classes(tmp_path, layout, tested):
    for pattern, name in itertools.product(layout.split(), ("cat", "dog")):
        (folder := tmp_path / "data" / pattern.format(name)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 9).save(folder / "a.png")
    for path in (tmp_path / "data", shutil.make_archive(tmp_path / "a", "zip", tmp_path / "data")):
        train, test = read(path)
        assert (train.classes, len(train), len(test or ())) == (["cat", "dog"], 2, tested)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.tif", np.float32([0.0, 0.5, 1.0])),
        ("a.tif", np.float32([0, 128, 255])),
        ("a.png", np.uint16([0, 2048, 4095])),
        ("a.png", np.uint16([0, 32768, 65535])),
        ("a.tif", np.int32([-1024, 1024, 3071])),
        ("a.avif", np.uint8([0, 128, 255])),
    ],
)
def test_deep_and_float_images_keep_their_shades(tmp_path, name, pixels):
    Image.fromarray(np.tile(pixels.repeat(8), (8, 1))).save(tmp_path / name)
    shades = np.asarray(pictures.decode(tmp_path / name))[4, 4::8, 0]
    np.testing.assert_allclose(shades, [0, 128, 255], atol=3)


def test_large_data_streams_through_a_file(tmp_path, monkeypatch):
    x = RANDOM.integers(256, size=(2000, 32, 32, 3), dtype=np.uint8)
    np.savez_compressed(tmp_path / "a.npz", x=x, y=np.arange(2000) % 2)
    expected = read(tmp_path / "a.npz")[0].hold_out(0.2, "a")[0]
    monkeypatch.setattr(spill, "IN_MEMORY", 2**16)
    monkeypatch.setattr(spill, "CHUNK", 2**16)
    tracemalloc.start()
    streamed = read(tmp_path / "a.npz")[0].hold_out(0.2, "a")[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(streamed.x, expected.x, strict=True)
    assert peak < x.nbytes / 4


def test_any_dataset():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            for x, y in zip(IMAGES, LABELS, strict=True):
                yield {"label": y, "image": Image.fromarray(x.transpose(1, 2, 0))}

    tensors = torch.utils.data.TensorDataset(torch.tensor(IMAGES), torch.tensor(LABELS))
    for dataset in (tensors, Stream(), (IMAGES, LABELS)):
        examples = given(dataset, "data")
        np.testing.assert_array_equal(examples.x[np.arange(6)], IMAGES, strict=True)
        assert examples.y.tolist() == LABELS.tolist()
    assert list(given([("é", "x"), ("", "y"), ("c", "x")], "data").x) == ["é", "", "c"]
    with pytest.raises(ValueError, match="item 2"):
        given([([1.0], 0), ([2.0], 1), ([1.0, 2.0], 0)], "data")
    with pytest.raises(ValueError, match="pass its dataset"):
        given(torch.utils.data.DataLoader(tensors), "data")


def test_a_records_side_of_the_split_ignores_the_others():
    examples = examples_of(from_arrays(RANDOM.normal(size=(2000, 3)), np.arange(2000) % 2, "test"))
    held = examples.hold_out(0.2, "a")[1]
    assert 340 < len(held) < 460
    fewer = examples[np.arange(1999, 0, -1)].hold_out(0.2, "a")[1]
    assert set(held.x[:, 0]) ^ set(fewer.x[:, 0]) <= {examples.x[0, 0]}
    assert set(held.x[:, 0]) != set(examples.hold_out(0.2, "b")[1].x[:, 0])


@pytest.mark.parametrize(
    ("labels", "indices"),
    [([3, 1, 3], [1, 0, 1]), ([1, -1, 1], [1, 0, 1]), (["b", "a", "b"], [1, 0, 1])],
)
def test_labels(labels, indices):
    assert examples_of(from_arrays(np.zeros((3, 1)), labels, "test")).y.tolist() == indices


def test_augmentation_shifts_and_mirrors():
    images = torch.randn(2, 3, 8, 8)
    words = np.array([[1, 1, 1, 0], [0, 2, 0, 0]], np.uint16).view(np.uint64).ravel()
    moved = shift_and_flip(images, words)
    assert torch.equal(moved[0], images[0].flip(2))
    assert torch.equal(moved[1, :, 1:, :-1], images[1, :, :-1, 1:])


def test_train_and_test_are_no_classes(tmp_path):
    for name in ("train", "test"):
        (tmp_path / name).mkdir()
        Image.new("L", (8, 8)).save(tmp_path / name / "cat.1.png")
    with pytest.raises(ValueError, match="train/CLASS/"):
        read(tmp_path)
    (tmp_path / "test").rename(tmp_path / "bus")
    assert read(tmp_path)[0].classes == ["bus", "train"]


def test_a_sparse_matrix_reads_like_the_dense_one():
    dense = RANDOM.normal(size=(6, 5)).astype(np.float32) * (RANDOM.random((6, 5)) < 0.4)
    dense[5] = dense[0]
    x = examples_of(from_arrays(sparse.coo_matrix(dense), LABELS, "test")).x
    np.testing.assert_array_equal(x[np.array([4, 1])], dense[[4, 1]])
    assert len(set(x.digests)) == len(np.unique(dense, axis=0))
    dense[3, 2] = np.nan
    with pytest.raises(ValueError, match="row 3 of x has a NaN"):
        from_arrays(sparse.csr_array(dense), LABELS, "test")
