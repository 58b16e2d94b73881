"""Random arrays as tensorstore writes them: `python zarr_cases.py FOLDER`.

It is a program because a process that has used tensorstore cannot fork.
"""

import sys

import ml_dtypes
import numpy as np

STORES = ("plain", "ocdbt")
COMPRESSORS = (None, "zstd", "zstd", "gzip", "blosc")


def arrays():
    """By name: the values, and the driver and metadata to store them with."""
    random, cases = np.random.default_rng(0), {}

    def pick(*choices):
        return choices[random.integers(len(choices))]

    for number in range(80):
        shape = [int(n) for n in random.integers(1, 9, random.integers(4))]
        chunk = [int(random.integers(1, 6)) for _ in shape]
        dtype = np.dtype(pick("float64", "float32", "float16", ml_dtypes.bfloat16))
        fill, compressor, is_big = pick(0, 0, 1.5, "NaN"), pick(*COMPRESSORS), pick(0, 0, 0, 1)
        values = np.array(random.normal(size=shape))
        values[random.random(shape) < 0.05] = pick(np.nan, np.inf, -np.inf)
        if shape:
            values[: chunk[0] * pick(0, 1)] = float(fill)  # such chunks are not stored
        metadata = {"shape": shape, "fill_value": fill}
        if (driver := pick("zarr", "zarr3")) == "zarr":
            metadata |= {
                "dtype": "bfloat16" if dtype.kind == "V" else "<>"[is_big] + dtype.str[1:],
                "chunks": chunk,
                "compressor": compressor and {"id": compressor},
                "order": pick("C", "C", "F") if len(shape) > 1 else "C",
                "dimension_separator": pick(".", "/"),
            }
        else:
            codecs = [{"name": "bytes", "configuration": {"endian": ("little", "big")[is_big]}}]
            codecs += [{"name": compressor}] if compressor else []
            if shape and pick(0, 1):
                place = pick("start", "end")
                sharding = {"chunk_shape": chunk, "codecs": codecs, "index_location": place}
                codecs = [{"name": "sharding_indexed", "configuration": sharding}]
                chunk = [2 * size for size in chunk]
            grid = {"name": "regular", "configuration": {"chunk_shape": chunk}}
            metadata |= {"data_type": dtype.name, "chunk_grid": grid, "codecs": codecs}
        cases[f"params.layer_{number}"] = values.astype(dtype), driver, metadata
    return cases


def write(folder):
    import tensorstore

    # Small nodes make a tree of several levels.
    config = {"max_decoded_node_bytes": 600, "max_inline_value_bytes": 60}
    context = tensorstore.Context({"file_io_sync": False})
    for store in STORES:
        base = {"driver": "file", "path": f"{folder}/{store}/step-1/"}
        if store == "ocdbt":
            base = {"driver": "ocdbt", "base": base, "config": config}
        for name, (values, driver, metadata) in arrays().items():
            spec = {"driver": driver, "kvstore": base, "path": name, "metadata": metadata}
            tensorstore.open(spec, create=True, context=context).result().write(values).result()


if __name__ == "__main__":
    write(sys.argv[1])
