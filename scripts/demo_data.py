"""Write the demo's data: made-up table bookings and support tickets, filled into model-written sentence patterns."""

import csv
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
PROBLEMS = {
    "billing": (
        "I was charged twice for the {thing}",
        "the invoice for my {thing} shows the wrong amount",
        "my card was billed, but I never ordered a {thing}",
        "the discount on the {thing} is missing from my bill",
        "I need a receipt with tax for the {thing}",
    ),
    "shipping": (
        "my {thing} has not arrived",
        "the tracking page for the {thing} has not moved in a week",
        "the courier left my {thing} at the wrong house",
        "I have moved, so the {thing} must go to another address",
        "the parcel with the {thing} is stuck at customs",
    ),
    "returns": (
        "I want to send the {thing} back",
        "the {thing} is the wrong colour, so I would like to swap it",
        "I need a return label for the {thing}",
        "I changed my mind about the {thing}",
        "the {thing} was a gift, and I already have one",
    ),
    "repairs": (
        "the {thing} will not turn on",
        "my {thing} makes a loud noise",
        "a part of the {thing} broke off",
        "the {thing} stops after a few minutes",
        "my {thing} gets very hot and smells",
    ),
    "account": (
        "I can't log in to see my {thing} order",
        "the password reset mail never comes",
        "I want my profile deleted",
        "someone else has signed in as me",
        "I need to change the email on my profile",
    ),
}
THINGS = ("kettle", "lamp", "blender", "heater", "radio", "toaster", "fan", "drill", "printer", "speaker")
GREETINGS = ("Hello,", "Hi there,", "Good morning,", "Sorry to bother you, but", "Dear team,", "Help:")
CLOSINGS = {
    "high": ("I need this fixed today.", "Please hurry!", "This can't wait.", "Call me right away."),
    "low": ("No rush.", "Whenever you have time.", "Thanks.", "Next week is fine."),
}
TICKETS = range(1, 201)
NEW_TICKETS = range(201, 261)
PAIRS = {"train": 128, "held_out": 32}


def booking(rng: random.Random, part: str) -> dict[str, str]:
    name = rng.choice(NAMES[part].split())
    day = rng.choice(DAYS)
    guests = rng.randint(2, 9)
    hour = rng.randint(5, 9)
    minute = rng.choice(("00", "00", "15", "30", "45"))
    time = f"{hour} pm" if minute == "00" else f"{hour}:{minute} pm"
    guests_text = rng.choice((guests, NUMBERS[guests - 2]))
    prompt = rng.choice(PATTERNS[part]).format(name=name, day=day, time=time, guests=guests_text)
    answer = {"name": name, "guests": guests, "day": day[:3].lower(), "time": f"{hour}:{minute} pm"}
    return {"prompt": prompt[0].upper() + prompt[1:], "completion": json.dumps(answer)}


def pair(rng: random.Random, part: str) -> dict[str, str]:
    """A question about a booking, with the bare answer preferred to a sentence."""
    request = booking(rng, part)
    name = json.loads(request["completion"])["name"]
    day = next(day for day in DAYS if day in request["prompt"])
    question, answer, sentences = rng.choice(
        (
            (
                "Who is the booking for?",
                name,
                ("The booking is for {}.", "I'm booking a table for {}.", "It is for {}."),
            ),
            ("Which day is it for?", day, ("The booking is for {}.", "It's for {}.", "The day is {}.")),
        )
    )
    return {
        "prompt": f"{request['prompt']}\n{question}",
        "chosen": answer,
        "rejected": rng.choice(sentences).format(answer),
    }


def ticket(rng: random.Random, number: int) -> dict[str, object]:
    team = rng.choice(list(PROBLEMS))
    urgency = rng.choice(list(CLOSINGS))
    problem = rng.choice(PROBLEMS[team]).format(thing=rng.choice(THINGS))
    message = f"{rng.choice(GREETINGS)} {problem}. {rng.choice(CLOSINGS[urgency])}"
    return {"ticket": number, "message": message, "team": team, "urgency": urgency}


def write_tickets(name: str, rng: random.Random, numbers: range) -> None:
    with (FOLDER / name).open("w", newline="") as file:
        writer = csv.DictWriter(file, ["ticket", "message", "team", "urgency"], lineterminator="\n")
        writer.writeheader()
        writer.writerows(ticket(rng, number) for number in numbers)


if __name__ == "__main__":
    rng = random.Random(0)
    for part, count in ROWS.items():
        (FOLDER / f"{part}.jsonl").write_text("".join(json.dumps(booking(rng, part)) + "\n" for _ in range(count)))
    write_tickets("tickets.csv", rng, TICKETS)
    for part, count in PAIRS.items():
        (FOLDER / f"{part}_pairs.jsonl").write_text("".join(json.dumps(pair(rng, part)) + "\n" for _ in range(count)))
    write_tickets("new-tickets.csv", rng, NEW_TICKETS)
