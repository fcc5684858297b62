# The default attacks under every threat, the query threat too.
threats: [query, transfer, graybox, whitebox]
