"""Whether a disruption budget of the user's own covers some pods. A pod under two budgets can never be evicted."""

from baton_operator.objects import Object


def covers(budget: Object, labels: dict[str, str]) -> bool:
    selector = budget["spec"].get("selector")
    if selector is None:  # whereas an empty one selects every pod
        return False
    expressions = selector.get("matchExpressions", [])
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        _holds(each, labels) for each in expressions
    )


def _holds(expression: Object, labels: dict[str, str]) -> bool:
    key, operator = expression["key"], expression["operator"]
    found = labels.get(key) in expression["values"] if operator in ("In", "NotIn") else key in labels
    return found == (operator in ("In", "Exists"))
