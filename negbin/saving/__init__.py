"""A fit as one JSON file that holds no row of the data. ``docs/saving.md`` describes the format."""
