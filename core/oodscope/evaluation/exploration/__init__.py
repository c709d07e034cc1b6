"""The table behind the dashboard's Explorer, selections of its rows, and the aggregates that its views display."""
