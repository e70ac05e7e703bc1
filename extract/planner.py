from eopt.extract.decisions import Candidate


class Planner:
    def __init__(self, context, original, simplified, before):
        self.context, self.g = context, simplified

    def best(self):
        return Candidate(self.g, self.context.meter.usage(self.g), self.g)
