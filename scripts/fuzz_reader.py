"""Read randomly damaged tables under a cap on memory. Only a table or an InputError may come out.

    python scripts/fuzz_reader.py [--minutes 10] [--seed 0]

The exit status is 1 if anything else does, or if a file takes over ten seconds. It needs Linux.
"""

import argparse
import gzip
import io
import logging
import random
import resource
import sys
import tempfile
import traceback
import warnings
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from zipfile import ZipFile

import openpyxl

from swarmfit.data.read import ReadOptions, read_like, read_table
from swarmfit.errors import InputError

MEMORY_LIMIT = 6 * 2**30
TEXTS = [
    b"id,size,when,colour,label\n" + b"1,1.5,2024-01-31,red,a\n2,-2,2024-02-03 10:15,blue,b\n" * 9,
    b'Title\n\ncost;day;y\n1.200,5 kg;31/01/24;"a; b"\n(3,5);1/2/24;c\n4;May 3, 2020;c\nTotal;;\n',
    b"0 1 2 3\n0.5 1e3 7% 1\n1.5 ? 8% 0\n2.5 4 9% 1\n",
    b"Q1\tQ2\tQ3\n---\t---\t---\n" + b"yes\t'no way'\t1990\nno\tyes\t2000\n" * 8,
    b"@relation r\n@attribute a real [0,1]\n@attribute 'b c' {u,'v w'}\n@attribute d date\n"
    b"@attribute y {0,1}\n@outputs y\n@data\n1,u,2020-01-01,0\n{0 2, 1 'v w', 3 1}\n?,u,?,1\n",
    b"@relation r\n@attribute d date yy-MM-dd\n@attribute s string\n@attribute y\n {p,q}\n"
    b"@inputs d\n@data\n20-01-31,01,p % note\n45-12-01,'02',q, {1}\n{1 x}\n",
    b"day,month,fee,took,y\n"
    + b"20240131,2024-01, $-  ,26:30:00,1\n20240203,2024Q2,$(3),1:00:00,2\n" * 4,
]
FRAGMENTS = [bytes([byte]) for byte in b",;\t |\n\r\"'\\{}%#@-.:/0919e\0\xff\xe9"]
FRAGMENTS += [
    b"1e999",
    b"nan",
    b"9" * 400,
    b"\xef\xbb\xbf",
    b"\xff\xfe",
    b"99:99",
    b"+25:00",
    b"sep=",
]
FRAGMENTS += [
    text.encode() for text in ("²", "٣", "\u2028", "0000-00-00", "#N/A", "Total", "@data")
]
OPTIONS = [{}] * 4 + [{"target": None}, {"decimal": "comma"}, {"header": True}, {"header": False}]
OPTIONS += [{"encoding": "cp1251"}, {"encoding": "utf-16"}]
OPTIONS += [{"skip": 2}, {"delimiter": "whitespace"}, {"quote": "none"}, {"task": "regression"}]


def mutate_bytes(content, generator):
    content = bytearray(content)
    for _ in range(generator.choice([1, 1, 2, 4, 12])):
        start, copy_start = (generator.randrange(len(content) + 1) for _ in range(2))
        copied = content[copy_start : copy_start + generator.choice([3, 30])] * generator.choice(
            [1, 1, 50]
        )
        content[start : start + generator.choice([0, 1, 1, 8, 200])] = generator.choice(
            [b"", copied, *FRAGMENTS]
        )
    return bytes(content)


def generate_workbook(generator):
    book, original, mutated = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in [["size", "ok", "y"], [1.5, True, "a"], [2, None, "b"]]:
        book.active.append(row)
    book.save(original)
    with ZipFile(original) as source, ZipFile(mutated, "w") as copy:
        mutated_name = generator.choice([*source.namelist(), *["xl/worksheets/sheet1.xml"] * 9])
        for name in source.namelist():
            content = source.read(name)
            copy.writestr(
                name, mutate_bytes(content, generator) if name == mutated_name else content
            )
    return mutated.getvalue()


def generate_file(generator):
    text = generator.choice(TEXTS)
    if generator.random() < 0.9:
        return mutate_bytes(text, generator)
    return generator.choice(
        [generate_workbook(generator), mutate_bytes(gzip.compress(text, mtime=0), generator)]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    warnings.simplefilter("error")
    logging.disable()
    generator, deadline = random.Random(options.seed), perf_counter() + 60 * options.minutes
    failures, file_count = {}, 0
    with tempfile.TemporaryDirectory() as directory:
        path, new_path = Path(directory, "table"), Path(directory, "new")
        while (start := perf_counter()) < deadline:
            file_count, settings = file_count + 1, generator.choice(OPTIONS)
            path.write_bytes(content := generate_file(generator))
            new_path.write_bytes(new_content := mutate_bytes(content, generator))
            try:
                with suppress(InputError):
                    read_like(new_path, read_table(path, ReadOptions(**settings)).schema)
                if perf_counter() - start > 10:
                    raise TimeoutError
            except Exception:
                trace = traceback.format_exc(-3)
                if failures.setdefault(trace.rpartition("Error")[0], file_count) == file_count:
                    print(settings, content[:400], new_content[:400], trace, sep="\n", flush=True)
    print(f"{file_count:,} files, {len(failures)} distinct failures")
    sys.exit(bool(failures))
