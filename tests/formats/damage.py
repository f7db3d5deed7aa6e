"""Damaging a dump at random, as a bad copy or a hasty edit would."""

import random
import re


def damaged(text, count, seed=0):
    """Copies of `text`, each with one token dropped, doubled or replaced."""
    rng, tokens = random.Random(seed), re.findall(r"\w+|\s+|.", text)
    for _ in range(count):
        at = rng.randrange(len(tokens))
        new = rng.choice(["", tokens[at] * 2, rng.choice(tokens), "-1", "0", "99999999999", "?", '"x"'])
        yield "".join([*tokens[:at], new, *tokens[at + 1 :]])
