from torch import nn


class Net(nn.Linear):
    pass
