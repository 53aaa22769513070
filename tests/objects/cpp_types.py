"""Seeded C++ types of every form that changes a layout, and the path of each value in them."""

import random
from dataclasses import dataclass, field

PRELUDE = """
enum Plain { FIRST, SECOND = 70000 };
enum class Small : unsigned char { A, B = 200 };
struct Empty {};
typedef short Pair[2];
"""
TEMPLATES = """
template <class T, int N> struct Box { T items[N]; char tag; };
template <class T> struct Wrap : Empty { T value; };
"""
NUMBERS = ["char", "unsigned char", "short", "int", "unsigned", "long", "unsigned long long", "float", "double", "bool"]
OTHERS = ["Plain", "Small", "void*", "const float*"]
WIDTHS = {"unsigned char": 8, "short": 16, "int": 32, "unsigned": 32, "unsigned long long": 64}
NOISE = [
    "static int shared{0};",
    "static constexpr int K{0} = 3;",
    "int get{0}() const {{ return 1; }}",
    "using U{0} = int;",
]
MOST_VALUES = 14  # in a type that others may hold


@dataclass
class Generated:
    name: str
    text: str = ""
    values: list[str] = field(default_factory=list)  # "m1.m0[2]"
    bit_fields: list[str] = field(default_factory=list)
    can_be_base: bool = False
    is_plain: bool = True


def generate(count, seed=0, *, templates=True):
    rng, made = random.Random(seed), []
    for number in range(count):
        made.append(_Writer(rng, number, [each for each in made if len(each.values) <= MOST_VALUES], templates).write())
    return PRELUDE + TEMPLATES * templates + "".join(each.text for each in made), made


class _Writer:
    def __init__(self, rng, number, earlier, templates):
        self.rng, self.number, self.earlier, self.templates = rng, number, earlier, templates
        self.made, self.members = Generated(f"T{number}"), 0
        self.is_union = rng.random() < 0.1
        self.packed = rng.random() < 0.12

    def write(self):
        rng, made, name = self.rng, self.made, self.made.name
        bases = [] if self.is_union or self.packed else self.bases()
        body = [self.member() for _ in range(rng.randint(1, 5))]
        body += [rng.choice(NOISE).format(self.number)] * (rng.random() < 0.3)
        if not self.is_union and not self.packed and rng.random() < 0.25:
            body.append(f"__attribute__((host, device)) {name}() {{}}")  # so that a derived class may fill its tail
            made.is_plain = False
        attribute = "alignas(16) " * (rng.random() < 0.1)
        key = "union" if self.is_union else rng.choice(["struct", "class"])
        text = f"{key} {attribute}{name}{' : ' * bool(bases)}{', '.join(bases)} {{ public: {' '.join(body)} }}"
        if self.packed:
            text = rng.choice(
                [
                    text.replace(key, f"{key} __attribute__((packed))", 1) + ";",
                    f"#pragma pack(push, 2)\n{text};\n#pragma pack(pop)",
                ]
            )
        else:
            text += ";"
        if rng.random() < 0.2:
            text, made.name = f"namespace n{self.number} {{\n{text}\n}}", f"n{self.number}::{name}"
        made.text, made.can_be_base = text + "\n", not self.is_union
        return made

    def bases(self):
        chosen, candidates = [], [each for each in self.earlier if each.can_be_base]
        for base in self.rng.sample(candidates, min(len(candidates), self.rng.choice([0, 0, 0, 1, 1, 2]))):
            if not set(base.values) & set(self.made.values):
                chosen.append(f"public {base.name}")
                self.take(base, "")
        chosen = chosen or ["public Empty"] * (self.templates and self.rng.random() < 0.1)
        self.made.is_plain = self.made.is_plain and not chosen
        return chosen

    def take(self, other, prefix):
        self.made.values += [prefix + value for value in other.values]
        self.made.bit_fields += [prefix + value for value in other.bit_fields]
        self.made.is_plain &= other.is_plain

    def name(self):
        self.members += 1
        return f"m{self.number}_{self.members}"

    def number_member(self):
        name = self.name()
        self.made.values.append(name)
        return f"{self.rng.choice(NUMBERS + OTHERS)} {name};"

    def member(self):
        rng, values = self.rng, self.made.values
        form = rng.choice(
            ["number"] * 4 + ["array", "nested", "nested", "bits", "bits", "anonymous", "template", "aligned"]
        )
        held = [each for each in self.earlier if each.is_plain or not (self.is_union or self.packed)]
        if form == "array":
            name, (kind, extents, last) = (
                self.name(),
                rng.choice([("int", "[3]", "[2]"), ("Pair", "[2]", "[1][1]"), ("char", "[2][3]", "[1][2]")]),
            )
            values.append(name + last)
            return f"{kind} {name}{extents};"
        if form == "nested" and held:
            name, inner, is_array = self.name(), rng.choice(held), rng.random() < 0.25
            self.take(inner, f"{name}{'[1]' * is_array}.")
            return f"{inner.name} {name}{'[2]' * is_array};"
        if form == "bits" and not self.packed:
            parts = []
            for _ in range(rng.randint(1, 3)):
                name, (kind, most) = self.name(), rng.choice(list(WIDTHS.items()))
                values.append(name)
                self.made.bit_fields.append(name)
                parts += [
                    f"{kind} {name} : {rng.randint(2, most)};",
                    *[f"int : {rng.choice([0, 3])};"] * (rng.random() < 0.2),
                ]
            return " ".join(parts)
        if form == "anonymous":
            return f"union {{ {self.number_member()} {self.number_member()} }};"
        if form == "template" and self.templates and not self.packed:
            self.made.is_plain = False
            name, kind = self.name(), rng.choice(NUMBERS)
            values += [f"{name}.items[1].value", f"{name}.tag"]
            return f"Box<Wrap<{kind}>, {rng.randint(2, 3)}> {name};"
        return "alignas(16) " * (form == "aligned" and not self.packed) + self.number_member()
