"""Prints tables as docs/performance.md holds them."""


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells):
    row(*cells)
    row(*["---"] * len(cells))


def number(value):
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}"
