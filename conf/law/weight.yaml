defaults: [layer, _self_]
scope: weight
source: paired
