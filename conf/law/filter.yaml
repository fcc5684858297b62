scope: filter
source: paired
