"""What a person does by hand: replays and cancels. The commands, the REST API and the pages all call this."""
