"""Write the demo's data: made-up table bookings, filled into model-written sentence patterns."""

import json
import random
from pathlib import Path

FOLDER = Path(__file__).resolve().parent.parent / "recipes" / "demo"
# No name and no pattern of the held-out rows appears in training.
NAMES = {
    "train": "Ada Ben Carla Dmitri Elif Farid Grace Hugo Ines Jamal Kira Liam Mei Noor Omar Priya Rosa Sven Tariq Uma",
    "held_out": "Vera Wendell Ximena Yusuf Zoe Anton Bianca Chidi",
}
PATTERNS = {
    "train": (
        "Hi, this is {name}. Could we get a table for {guests} on {day} at {time}?",
        "{day} at {time}, {guests} people, under the name {name} please.",
        "Please book {guests} seats for {name}, {day} {time}.",
        "We are {guests} and would love to come on {day} around {time}. Thanks, {name}",
        "Any chance of {time} this {day}? It's for {name}, party of {guests}.",
        "{name} here! Table for {guests}, {time} on {day}.",
        "Can you fit {guests} of us in at {time} on {day}? My name is {name}.",
        "I'd like to reserve for {day}. There will be {guests} guests, arriving at {time}. Regards, {name}",
    ),
    "held_out": (
        "Good evening, {name} speaking. Is there room for {guests} at {time} on {day}?",
        "Put {name} down for {day}, please: {guests} diners, {time}.",
        "{guests} friends want dinner at {time} next {day}. Ask for {name}.",
    ),
}
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
NUMBERS = ("two", "three", "four", "five", "six", "seven", "eight", "nine")
ROWS = {"train": 240, "held_out": 32}


def booking(rng: random.Random, part: str) -> dict[str, str]:
    name, day = rng.choice(NAMES[part].split()), rng.choice(DAYS)
    guests, hour, minute = rng.randint(2, 9), rng.randint(5, 9), rng.choice(("00", "00", "15", "30", "45"))
    time = f"{hour} pm" if minute == "00" else f"{hour}:{minute} pm"
    said = rng.choice((guests, NUMBERS[guests - 2]))
    prompt = rng.choice(PATTERNS[part]).format(name=name, day=day, time=time, guests=said)
    answer = {"name": name, "guests": guests, "day": day[:3].lower(), "time": f"{hour}:{minute} pm"}
    return {"prompt": prompt[0].upper() + prompt[1:], "completion": json.dumps(answer)}


if __name__ == "__main__":
    rng = random.Random(0)
    for part, count in ROWS.items():
        (FOLDER / f"{part}.jsonl").write_text("".join(json.dumps(booking(rng, part)) + "\n" for _ in range(count)))
