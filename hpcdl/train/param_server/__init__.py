"""Training across groups: the servers, the relays, the coordinator, and a group's side of them."""
