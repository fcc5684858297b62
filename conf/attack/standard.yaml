# Our adaptive attacks, beside the usual ones of torchattacks, under every threat.
names: [adaptive, fgsm, pgd, eotpgd, apgd, cw, adaptive_query, square]
threats: [query, transfer, graybox, whitebox]
steps: 10
queries: 300
