# Records a player who chases a target, then waits for a model and asks it to do the same.
#
#   PEERLOOM_HOME=game godot3-server --path clients/godot3
extends Node

onready var peerloom = preload("res://peerloom.gd").new()


func _ready():
	peerloom.home = OS.get_environment("PEERLOOM_HOME")
	add_child(peerloom)
	if OS.has_environment("PEERLOOM_MICRO"):
		peerloom.launch(OS.get_environment("PEERLOOM_MICRO"), OS.get_environment("PEERLOOM_NETWORK"))
	while yield(peerloom.set_consent(true), "completed").has("error"):  # A real game asks the player first.
		if OS.get_ticks_msec() > 120000:
			printerr("the daemon did not start")
			return get_tree().quit(1)
		yield(get_tree().create_timer(0.2), "timeout")
	var known = yield(peerloom.wait_for_version("chaser", "", 0), "completed").get("version")

	for _round in range(20):
		var episode = peerloom.episode("chase")
		for _step in range(100):
			var target = Vector2(rand_range(-1, 1), rand_range(-1, 1))
			peerloom.record(episode, {"target": target, "move": 1 if target.x > 0 else 0})
		peerloom.end(episode, {"caught": true})
	print("flushed ", yield(peerloom.flush(120), "completed").get("done"))

	var model = yield(peerloom.wait_for_version("chaser", known if known else "", 180), "completed")
	print("version ", model.get("version"))
	var likeliest = {"temperature": 0}  # Without it, the move is drawn as people would choose it.
	var answer = yield(peerloom.act("chaser", {"target": Vector2(0.9, 0)}, likeliest), "completed")
	print("move ", answer["outputs"]["move"] if answer.get("outputs") else "by the fallback")
	var onnx = yield(peerloom.fetch_onnx("chaser"), "completed")
	print("onnx ", onnx.get("bytes", []).size(), " ", onnx.get("version"))
	get_tree().quit()
