"""A GPU's radix sort, for rows that many thread blocks share."""
