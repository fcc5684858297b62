scope: weight
source: paired
