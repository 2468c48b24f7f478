"""A replacement for the `time` module in which sleeping takes no real time."""


class SimulatedClock:
    def __init__(self):
        self.seconds = 0

    def monotonic(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds
