"""The public ops, and the routing and rules that they share."""
