"""A model with several entries over one table, one layer and one page of state."""

import torch
from torch import nn

DYNAMIC = ["write.ids:0=1..4", "write.rows:0=1..4", "read.query:0=1..300"]


class Notebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(10, 64), nn.Linear(64, 64)
        self.register_buffer("page", torch.zeros(4, 64))


class Method(nn.Module):
    """A function of a module as a module of its own, which also holds `views` of its buffers."""

    def __init__(self, book, **views):
        super().__init__()
        self.book = book
        for name, view in views.items():
            self.register_buffer(name, view)


class Write(Method):
    def forward(self, ids, rows):
        written = self.book.mix(self.book.table(ids)).tanh()
        self.book.page.index_copy_(0, rows, written)
        return written


class Read(Method):
    """It never writes, so on its own the page would be a constant of zeros."""

    def forward(self, query):
        scores = self.book.mix(query).tanh() @ self.book.page.T
        return {"scores": scores, "side": torch.cond(scores.sum() > 0, lambda x: x + 1, lambda x: x - 1, (query[0],))}


class Peek(Method):
    def forward(self):
        return self.line * 2


class Mark(Method):
    def forward(self, amount):
        self.margin.add_(amount)


def entries():
    torch.manual_seed(0)
    book = Notebook().eval()
    return {
        "write": (Write(book), (torch.tensor([3, 7]), torch.tensor([1, 2]))),
        "read": (Read(book), (), {"query": torch.randn(3, 64)}),
        "peek": (Peek(book, line=book.page[1]), ()),
        "mark": (Mark(book, margin=book.page[:, 5:9:2].T), (torch.randn(2, 4),)),
    }


def calls():
    """Calls that each depend on the ones before, at other sizes than the examples'."""
    query = torch.linspace(-1, 1, 5 * 64).view(5, 64)
    return [
        ("read", {"query": query[:1]}),
        ("write", {"ids": torch.tensor([9, 0, 4]), "rows": torch.tensor([3, 1, 0])}),
        ("read", {"query": query}),
        ("mark", {"amount": torch.arange(8.0).view(2, 4)}),
        ("peek", {}),
        ("write", {"ids": torch.tensor([2]), "rows": torch.tensor([2])}),
        ("read", {"query": -query}),
    ]


def eager_results():
    modules = {name: entry[0] for name, entry in entries().items()}
    with torch.no_grad():
        return [modules[name](**inputs) for name, inputs in calls()]
