"""Which faults a seed has, how often each strikes, and the tally."""

import random
from collections import Counter

# The chance at each opportunity. A seed leaves some faults out, so that none always masks another.
_RATES = {
    "failed open": (0, 0, 0, 0.005),
    "failed read": (0, 0, 0, 0.002),
    "failed write": (0, 0, 0.02, 0.1),
    "short write": (0, 0.1, 0.5),
    "failed sync": (0, 0, 0.02, 0.15),
    "lost relay message": (0, 0.1, 0.5, 1),
    "cancellation": (0, 0.1, 0.4),
}


class Dice:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.rates = {fault: self.rng.choice(rates) for fault, rates in _RATES.items()}
        self.tally = Counter()
        self.calm = False

    def count(self, what):
        self.tally[what] += 1

    def tempts(self, fault):
        return not self.calm and self.rng.random() < self.rates[fault]

    def strikes(self, fault):
        struck = self.tempts(fault)
        if struck:
            self.count(fault)
        return struck
