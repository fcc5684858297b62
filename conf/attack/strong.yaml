# The attacks that decide a verdict, under every threat, as rn.evaluate runs them.
names: [adaptive, adaptive_query, square]
steps: 20
queries: 1000
