"""Small IDX files of stripes, whose height is the digit."""

import gzip
import struct

import numpy as np


def encoded(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def write(folder, training=40, test=20):
    folder.mkdir(exist_ok=True)
    for part, count in (("train", training), ("t10k", test)):
        labels = (np.arange(count) % 10).astype(np.uint8)
        images = np.zeros((count, 28, 28), np.uint8) + 255 * (
            np.arange(28)[:, None] <= 2 * labels[:, None, None]
        )
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(encoded(images.astype(np.uint8))))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(encoded(labels)))
    return folder
