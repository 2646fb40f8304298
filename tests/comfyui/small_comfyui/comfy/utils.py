bars = []


class ProgressBar:
    def __init__(self, total):
        self.done = 0
        bars.append(self)

    def update(self, count):
        self.done += count
