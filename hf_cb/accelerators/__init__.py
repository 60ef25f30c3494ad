from ..kernels.attention import Attention


class Accelerators:
    def __init__(self, host, stats):
        self.patches = []
        self.attention = Attention()

    def expect(self, jobs, rows):
        pass
