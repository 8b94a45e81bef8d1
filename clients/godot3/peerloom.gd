# A client of Peerloom's local HTTP API, for Godot 3. Add it to the scene tree.
#
# No call blocks. Those that answer are coroutines: `yield(peerloom.flush(), "completed")`.
# An answer is a Dictionary, which has the keys "error" and "message" if the call failed.
extends Node

const SEND_EVERY_S = 0.25
const SAMPLES_PER_REQUEST = 256
const REQUESTS_MAX = 4096  # While the daemon is away. Past it, episodes are dropped and counted.

var home = ""  # The daemon's home, which holds api.json.
var dropped = 0  # Samples that the daemon refused, or that found no room or no consent here.

var _api = {}
var _queue = []  # Samples and changes of consent, oldest first. The first may be on its way.
var _refused = false  # Whether the game has withdrawn consent.
var _versions = {}  # Of the models that the engine runs itself.
var _sending = false
var _clock = 0.0


# Start the daemon that ships with the game. It stops when the game does.
func launch(executable, network_file):
	var arguments = ["--network", network_file, "--home", home, "--with-process", str(OS.get_process_id())]
	return OS.execute(executable, arguments, false) > 0


# Pass the result to `record` and `end`. `options` may have "player" and "bot".
func episode(stream, options = {}):
	var opened = options.duplicate()
	opened["stream"] = stream
	opened["episode"] = Crypto.new().generate_random_bytes(16).hex_encode()
	opened["sequence"] = 0
	return opened


func record(episode, sample):
	var body = _open_request(episode)
	if body == null:
		dropped += 1
	else:
		body["samples"].append(_plain(sample))


# `how` is "terminated", "truncated" or "abandoned".
func end(episode, outcome = {}, how = "terminated"):
	var body = _open_request(episode)
	if body != null:
		body["outcome"] = _plain(outcome)
		body["end"] = how


# A refusal holds at once, whether the daemon is running or not. Either choice is sent again until the daemon has it,
# even after this call has answered with an error.
func set_consent(given):
	_refused = not given
	if _refused:
		for entry in _queue:
			dropped += entry["body"].get("samples", []).size()
		for index in range(_queue.size() - 1, -1, -1):
			if not _queue[index]["body"].has("version"):
				_queue.remove(index)
		var folder = Directory.new()
		if folder.file_exists(home.plus_file("spool/consent")):
			folder.remove(home.plus_file("spool/consent"))  # The last run's "yes".
	if _queue.empty() or _queue.back()["body"].get("consent") != bool(given):
		_enqueue(HTTPClient.METHOD_PUT, "/v1/consent", {"consent": bool(given)})
	_clock = SEND_EVERY_S
	return _after_queue(HTTPClient.METHOD_GET, "/v1/consent", null, 30)


# For an engine that runs the file from `fetch_onnx` itself: the version that it uses from now on, or null for none.
func use_version(model, version):
	if not _versions.has(model) or _versions[model] != version:
		_versions[model] = version
		_enqueue(HTTPClient.METHOD_PUT, "/v1/models/%s/running" % model.http_escape(), {"version": version})


# "outputs" is null or absent when the game's own fallback should answer.
func infer(model, inputs):
	var body = {"inputs": _plain(inputs), "fallback": true}
	return request(HTTPClient.METHOD_POST, "/v1/models/%s/infer" % model.http_escape(), body)


# Adds a sample to the player's history, which stays on this machine. Once it has completed,
# `infer` with no inputs answers from that history.
func remember(model, sample):
	var body = {"sample": _plain(sample)}
	return request(HTTPClient.METHOD_POST, "/v1/models/%s/remember" % model.http_escape(), body)


# The history is in "columns", oldest first.
func recall(model):
	return request(HTTPClient.METHOD_POST, "/v1/models/%s/recall" % model.http_escape(), {})


# As `infer`, with the action drawn from the policy.
# `options` may hold "temperature", "seed", "player" and "episode".
func act(model, inputs, options = {}):
	var body = options.duplicate()
	body["inputs"] = _plain(inputs)
	body["fallback"] = true
	return request(HTTPClient.METHOD_POST, "/v1/models/%s/act" % model.http_escape(), body)


# Answers when "version" is neither null nor `newer_than`, or after `timeout` seconds.
func wait_for_version(model, newer_than = "", timeout = 60):
	var path = "/v1/models/%s?newer_than=%s&timeout=%d" % [model.http_escape(), newer_than, timeout]
	return request(HTTPClient.METHOD_GET, path, null, timeout)


# The ONNX file is in "bytes", and its hash in "version".
func fetch_onnx(model):
	return request(HTTPClient.METHOD_GET, "/v1/models/%s/onnx" % model.http_escape())


# What the studio has set, or what this device's arm of an experiment gets, or else `fallback`. Episodes that were
# recorded before the call are sent first, so that they do not count for the experiment.
func value(value_name, fallback):
	_clock = SEND_EVERY_S
	var path = "/v1/values/%s" % value_name.http_escape()
	var answer = yield(_after_queue(HTTPClient.METHOD_POST, path, {"default": _plain(fallback)}, 2), "completed")
	return answer.get("value", fallback)


func flush(timeout = 30):
	return _after_queue(HTTPClient.METHOD_POST, "/v1/flush", {"timeout": timeout}, timeout)


# With no argument, it erases the player of this machine. Where players have names, give one, or true for everyone.
func forget(player = false, timeout = 30):
	var body = {"timeout": timeout}
	body["everyone" if typeof(player) == TYPE_BOOL else "player"] = player
	return _after_queue(HTTPClient.METHOD_POST, "/v1/forget", body, timeout)


# "code" is for the player to keep. With it, the studio can erase their play after this home is gone.
func erasure_code(player = null):
	return request(HTTPClient.METHOD_POST, "/v1/erasure-code", {"player": player})


func status():
	return request(HTTPClient.METHOD_GET, "/v1/status")


func request(method, path, body = null, wait = 0):
	var file = File.new()
	if _api.empty() and file.open(home.plus_file("api.json"), File.READ) == OK:
		_api = parse_json(file.get_as_text())
		file.close()
	if _api.empty():
		yield(get_tree(), "idle_frame")
		return {"error": "unreachable", "message": "the daemon has not started"}
	var http = HTTPRequest.new()
	http.timeout = int(wait) + 30
	add_child(http)
	var headers = ["Authorization: Bearer " + _api["token"], "Content-Type: application/json"]
	var reply = [-1]
	if http.request(_api["url"] + path, headers, false, method, "" if body == null else _json(body)) == OK:
		reply = yield(http, "request_completed")
	else:
		yield(get_tree(), "idle_frame")
	http.queue_free()
	if reply[0] != HTTPRequest.RESULT_SUCCESS or reply[1] == 401:
		_api = {}  # A daemon that restarts has a new port and token.
		return {"error": "unreachable", "message": "the daemon does not answer"}
	if reply[1] == 200 and path.ends_with("/onnx"):
		var download = {"bytes": reply[3]}
		for header in reply[2]:
			if header.to_lower().begins_with("peerloom-version:"):
				download["version"] = header.split(":")[1].strip_edges()
		return download
	var answer = parse_json(reply[3].get_string_from_utf8())
	return answer if answer is Dictionary else {"error": "failed", "message": "HTTP status %d" % reply[1]}


func _process(delta):
	_clock += delta
	if _clock >= SEND_EVERY_S and not _sending:
		_clock = 0.0
		_send()


# A request that is sent twice counts once, because of its sequence number.
func _send():
	_sending = true
	for _count in range(_queue.size()):
		if _queue.empty():
			break
		var entry = _queue[0]
		entry["sent"] = true
		var answer = yield(request(entry["method"], entry["path"], entry["body"]), "completed")
		if answer.get("error") == "unreachable":
			break
		if answer.has("error") and _queue.has(entry):
			dropped += entry["body"].get("samples", []).size()
			push_error("Peerloom: " + answer["message"])
		_queue.erase(entry)
	_sending = false


func _enqueue(method, path, body):
	_queue.append({"method": method, "path": path, "body": body, "sent": false})


func _open_request(episode):
	if _refused:
		return null
	for index in range(_queue.size() - 1, -1, -1):
		var entry = _queue[index]
		if not entry["body"].has("episode"):
			break  # A sample must not overtake a change of consent or of version.
		if entry["body"]["episode"] == episode["episode"]:
			if not entry["sent"] and entry["body"]["samples"].size() < SAMPLES_PER_REQUEST:
				return entry["body"]
			break
	if _queue.size() >= REQUESTS_MAX:
		episode["episode"] = Crypto.new().generate_random_bytes(16).hex_encode()  # So that no episode has a gap.
		return null
	episode["sequence"] += 1
	var body = episode.duplicate()
	body["samples"] = []
	body["versions"] = _versions.duplicate()
	_enqueue(HTTPClient.METHOD_POST, "/v1/record", body)
	return body


func _after_queue(method, path, body, timeout):
	var deadline = OS.get_ticks_msec() + timeout * 1000
	var last = null if _queue.empty() else _queue.back()
	yield(get_tree(), "idle_frame")
	while _queue.has(last):
		if OS.get_ticks_msec() > deadline:
			return {"error": "unreachable", "message": "the daemon does not answer"}
		yield(get_tree(), "idle_frame")
	return yield(request(method, path, body, timeout), "completed")


# Godot's own to_json keeps only six decimals of a float.
func _json(value):
	var parts = PoolStringArray()
	if value is Dictionary:
		for key in value:
			parts.append(to_json(str(key)) + ":" + _json(value[key]))
		return "{" + parts.join(",") + "}"
	if value is Array:
		for item in value:
			parts.append(_json(item))
		return "[" + parts.join(",") + "]"
	if value is float and value != floor(value) and abs(value) > 1e-290:
		var exponent = int(floor(log(abs(value)) / log(10))) - 16
		return "%de%d" % [int(value * pow(10, -exponent)), exponent]
	return to_json(value)


# A copy that JSON can hold.
func _plain(value):
	match typeof(value):
		TYPE_DICTIONARY:
			var copy = {}
			for key in value:
				copy[key] = _plain(value[key])
			return copy
		TYPE_ARRAY, TYPE_INT_ARRAY, TYPE_REAL_ARRAY, TYPE_VECTOR2_ARRAY, TYPE_VECTOR3_ARRAY:
			var copy = []
			for item in value:
				copy.append(_plain(item))
			return copy
		TYPE_RAW_ARRAY:
			return Marshalls.raw_to_base64(value)
		TYPE_VECTOR2:
			return [value.x, value.y]
		TYPE_VECTOR3:
			return [value.x, value.y, value.z]
	return value
