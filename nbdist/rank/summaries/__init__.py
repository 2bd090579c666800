"""The one way of walking and summarising a value on its rank."""
