"""Order statistics, searches and compactions: what is built on the sorts, or on their keys."""
