defaults: [plain, _self_]
name: none
