"""Texts to edit, each with its instruction. Most of a good answer is a copy of the text.

SmolLM2-135M does copy each with changes, though seldom with those that were asked for.
"""

EDITS = [
    (
        "Rewrite this code, and rename the variable `total` to `amount`.",
        """def summarise(orders):
    total = 0
    late = []
    for order in orders:
        if order.status == "cancelled":
            continue
        total += order.price * order.quantity
        if order.shipped_on > order.promised_on:
            late.append(order.number)
    if not orders:
        return {"sum": 0, "average": 0, "late": []}
    average = total / len(orders)
    return {"sum": total, "average": average, "late": sorted(late)}""",
    ),
    (
        "Correct the spelling mistakes in this text.",
        "The ferry leaves the north pier at seven each morning and reaches the island an hour later. Passengers who "
        "bring a bicycle shoud arrive twenty minutes early, becuase the lower deck is loaded first. Tickets are sold "
        "at the kiosk beside the gate, and children under five travel free. In winter the last boat returns at four, "
        "and it may be cancelled when the wind is strong. If that happens, you will recieve a message on your phone, "
        "and the inn by the harbour keeps a few rooms for stranded visitors.",
    ),
    (
        "Repeat this JSON, and change the port to 9090.",
        """{
  "name": "inventory",
  "description": "Keeps count of what is on the shelves",
  "host": "localhost",
  "port": 8080,
  "database": {"engine": "postgres", "user": "stock", "pool_size": 12, "timeout_seconds": 30},
  "logging": {"level": "warning", "file": "inventory.log", "keep_days": 14},
  "features": ["barcodes", "weekly reports", "low stock alerts"]
}""",
    ),
]
