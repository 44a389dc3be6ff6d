"""Values that every other package shares: types, layouts, views, errors and traits."""
