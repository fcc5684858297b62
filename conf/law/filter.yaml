defaults: [layer, _self_]
scope: filter
source: paired
