"""The tools of the agent benchmark."""

import json


def find_orders(customer: str, status: str = "any") -> str:
    """List a customer's orders, with the newest first.

    Args:
        customer: The customer's email address.
        status: One of open, shipped, returned and any.
    """
    return json.dumps([{"order": 4100 + number, "customer": customer, "status": status} for number in range(2)])


def track_parcel(order: int) -> str:
    """Tell where an order's parcel is, and when it should arrive.

    Args:
        order: The number of the order.
    """
    return json.dumps({"order": order, "carrier": "Northpost", "last_seen": "the depot in Leeds", "days_left": 2})


def search_policies(query: str) -> str:
    """Search the shop's rules on delivery, returns and refunds.

    Args:
        query: A few words about the subject.
    """
    return f"About {query}: a parcel that is over five working days late is sent again or refunded, at no cost."


def refund(order: int, amount: float, reason: str) -> str:
    """Pay money back to the customer.

    Args:
        order: The number of the order.
        amount: The sum, in the order's currency.
        reason: One sentence for the accounts.
    """
    return f"Refunded {amount} for order {order}: {reason}"
