class Length:
    def fit(self, values):
        self.longest = max(map(len, values))

    def transform(self, values):
        return [len(value) / self.longest for value in values]
