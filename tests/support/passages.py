"""Chats for SmolLM2 whose replies repeat a passage, and others whose replies do not."""

PASSAGE = (
    "The harbour town woke slowly that morning. Fishing boats came back before sunrise with their holds "
    "half empty, and the gulls followed them in anyway. On the quay, Marta counted crates and wrote each "
    "number in a small green book. Her brother argued with a buyer from the city about the price of "
    "mackerel, while the baker's van waited behind them with its engine running."
)
CODE = '''def total_price(items, tax_rate):
    """Returns the price of all items, including tax."""
    total = 0
    for item in items:
        if item.quantity > 0:
            total += item.price * item.quantity
    return round(total * (1 + tax_rate), 2)
'''


def _chats(**texts):
    return {name: [{"role": "user", "content": text}] for name, text in texts.items()}


REPEATING = _chats(
    quote=f"Repeat this passage word for word:\n\n{PASSAGE}",
    correct=f"Fix the spelling mistakes in this text:\n\n{PASSAGE.replace('morning', 'mornnig')}",
    rename=f"Rename the function to `order_total` and show the whole code:\n\n```python\n{CODE}```",
)
OTHER = _chats(
    story="Write a short story about a lighthouse keeper.",
    explain="Explain why the sky is blue.",
    advise="Give me five tips for sleeping better.",
    summarize=f"What is the mood of this passage, and why?\n\n{PASSAGE}",
    program="Write a Python function that checks whether a number is prime.",
)
