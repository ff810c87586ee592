"""Rows that a tiny model learns to sort within a second: one word of the message decides the team."""

import csv
import random

from benchmarks import tiny

TEAMS = {"boat": "Ships", "river": "Ships and water", "maps": "Sales", "seven": "Other"}
FILLERS = [word for word in tiny.WORDS if word not in TEAMS]


def rows(count, seed=0):
    rng = random.Random(seed)
    made = {}
    while len(made) < count:
        word = list(TEAMS)[len(made) % len(TEAMS)]
        message = " ".join([*rng.choices(FILLERS, k=rng.randint(2, 5)), word])
        made.setdefault(message, {"id": f"{len(made):03}", "message": message, "team": TEAMS[word]})
    return list(made.values())


def write(path, table):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(table[0]))
        writer.writeheader()
        writer.writerows(table)
    return path


def read(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))
