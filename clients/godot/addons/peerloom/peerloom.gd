extends Node
## A client of Peerloom's local HTTP API, for Godot 4.
##
## No call blocks. Those that answer are coroutines: [code]await Peerloom.flush()[/code].
## An answer is a Dictionary, which has the keys "error" and "message" if the call failed.

const SEND_EVERY_MS = 250
const SAMPLES_PER_REQUEST = 256
## While the daemon is away. Past it, samples are dropped and counted.
const REQUESTS_MAX = 4096

## The daemon's home, which holds api.json.
var home := "user://peerloom"
## Samples that the daemon refused, or that found no room or no consent here.
var dropped := 0

var _api := {}
# Samples, and changes of consent and of version, oldest first. The first may be on its way.
var _queue := []
var _refused := false  # Whether the game has withdrawn consent.
var _versions := {}  # Of the models that the engine runs itself.
var _sending := false
var _send_at_ms := 0


# An object, because arrays compare dictionaries by their contents.
class QueuedRequest:
	var method: HTTPClient.Method
	var path: String
	var body: Dictionary
	var sent := false


func _init() -> void:
	process_mode = Node.PROCESS_MODE_ALWAYS  # Consent is often changed in a pause menu.


func _process(_delta: float) -> void:
	if Time.get_ticks_msec() >= _send_at_ms and not _sending:
		_send_at_ms = Time.get_ticks_msec() + SEND_EVERY_MS
		_send()


## Starts the daemon that ships with the game. It stops when the game does.
## Both paths are of real files, and not of files inside the game's pack.
func launch(executable: String, network_file: String) -> bool:
	var arguments := PackedStringArray()
	arguments.append_array(["--network", ProjectSettings.globalize_path(network_file)])
	arguments.append_array(["--home", ProjectSettings.globalize_path(home)])
	arguments.append_array(["--with-process", str(OS.get_process_id())])
	return OS.create_process(ProjectSettings.globalize_path(executable), arguments) > 0


## Pass the result to [method record] and [method end]. The options may have "player" and "bot".
func episode(stream: String, options := {}) -> Dictionary:
	var opened := options.duplicate()
	opened["stream"] = stream
	opened["episode"] = _random_name()
	opened["sequence"] = 0
	return opened


func record(opened: Dictionary, sample: Dictionary) -> void:
	var entry := _open_request(opened)
	if entry == null:
		dropped += 1
	else:
		entry.body["samples"].append(_plain(sample))


## An episode ends as "terminated", "truncated" or "abandoned".
func end(opened: Dictionary, outcome := {}, how := "terminated") -> void:
	var entry := _open_request(opened)
	if entry != null:
		entry.body["outcome"] = _plain(outcome)
		entry.body["end"] = how


## A refusal holds at once, whether the daemon is running or not. Either choice is sent again
## until the daemon has it, even after this call has answered with an error.
func set_consent(given: bool) -> Dictionary:
	_refused = not given
	if _refused:
		for index in range(_queue.size() - 1, -1, -1):
			dropped += _queue[index].body.get("samples", []).size()
			if not _queue[index].body.has("version"):
				_queue.remove_at(index)
		var last_yes := ProjectSettings.globalize_path(home).path_join("spool/consent")
		if FileAccess.file_exists(last_yes):
			DirAccess.remove_absolute(last_yes)
	if _queue.is_empty() or _queue.back().body.get("consent", not given) != given:
		_enqueue(HTTPClient.METHOD_PUT, "/v1/consent", {"consent": given})
	_send_at_ms = 0
	return await _after_queue(HTTPClient.METHOD_GET, "/v1/consent", null, 30)


## For a game that runs the file from [method fetch_onnx] itself: the version that it uses from
## now on, or null for none.
func use_version(model: String, version: Variant) -> void:
	if not _versions.has(model) or _versions[model] != version:
		_versions[model] = version
		var path := "/v1/models/%s/running" % model.uri_encode()
		_enqueue(HTTPClient.METHOD_PUT, path, {"version": version})


## "outputs" is null or absent when the game's own fallback should answer.
func infer(model: String, inputs: Dictionary) -> Dictionary:
	var body := {"inputs": _plain(inputs), "fallback": true}
	return await request(HTTPClient.METHOD_POST, "/v1/models/%s/infer" % model.uri_encode(), body)


## Adds a sample to the player's history, which stays on this machine. Await it: from then on,
## [method infer] with no inputs answers from that history.
func remember(model: String, sample: Dictionary) -> Dictionary:
	var path := "/v1/models/%s/remember" % model.uri_encode()
	return await request(HTTPClient.METHOD_POST, path, {"sample": _plain(sample)})


## The history is in "columns", oldest first.
func recall(model: String) -> Dictionary:
	return await request(HTTPClient.METHOD_POST, "/v1/models/%s/recall" % model.uri_encode(), {})


## As infer, with the action drawn from the policy.
## The options are "temperature", "seed", "player" and "episode".
func act(model: String, inputs: Dictionary, options := {}) -> Dictionary:
	var body := {"inputs": _plain(inputs), "fallback": true}
	body.merge(options)
	return await request(HTTPClient.METHOD_POST, "/v1/models/%s/act" % model.uri_encode(), body)


## Answers when "version" is neither null nor the given one, or after the timeout in seconds.
func wait_for_version(model: String, newer_than := "", timeout := 60.0) -> Dictionary:
	var path := "/v1/models/%s?newer_than=%s&timeout=%d" % [model.uri_encode(), newer_than, timeout]
	return await request(HTTPClient.METHOD_GET, path, null, timeout)


## The ONNX file is in "bytes", and its hash in "version".
func fetch_onnx(model: String) -> Dictionary:
	return await request(HTTPClient.METHOD_GET, "/v1/models/%s/onnx" % model.uri_encode())


## What the studio has set, or what this device's arm of an experiment gets, or else the fallback.
## Episodes that were recorded before the call are sent first, so that they do not count for it.
func value(value_name: String, fallback: Variant) -> Variant:
	_send_at_ms = 0
	var path := "/v1/values/%s" % value_name.uri_encode()
	var body := {"default": _plain(fallback)}
	var answer: Dictionary = await _after_queue(HTTPClient.METHOD_POST, path, body, 2)
	return answer.get("value", fallback)


func flush(timeout := 30.0) -> Dictionary:
	return await _after_queue(HTTPClient.METHOD_POST, "/v1/flush", {"timeout": timeout}, timeout)


## With no argument, it erases the player of this machine. Where players have names, give one, or
## true for everyone.
func forget(player: Variant = false, timeout := 30.0) -> Dictionary:
	var body := {"timeout": timeout}
	body["everyone" if typeof(player) == TYPE_BOOL else "player"] = player
	return await _after_queue(HTTPClient.METHOD_POST, "/v1/forget", body, timeout)


## "code" is for the player to keep. With it, the studio can erase their play after this home is
## gone.
func erasure_code(player: Variant = null) -> Dictionary:
	return await request(HTTPClient.METHOD_POST, "/v1/erasure-code", {"player": player})


func status() -> Dictionary:
	return await request(HTTPClient.METHOD_GET, "/v1/status")


## Any operation of the API. The last argument is how many seconds the daemon was asked to wait.
func request(
	method: HTTPClient.Method, path: String, body: Variant = null, wait := 0.0
) -> Dictionary:
	if _api.is_empty() and FileAccess.file_exists(home.path_join("api.json")):
		_api = _parse(FileAccess.get_file_as_string(home.path_join("api.json")), {})
	var reply := []
	if not _api.is_empty():
		reply = await _exchange(method, path, body, wait)
	if reply.is_empty() or reply[0] != HTTPRequest.RESULT_SUCCESS or reply[1] == 401:
		_api = {}  # A daemon that restarts has a new port and token.
		await get_tree().process_frame  # So that a loop of retries lets the game run.
		return _unreachable()
	if reply[1] == 200 and path.ends_with("/onnx"):
		var download := {"bytes": reply[3]}
		for header in reply[2]:
			if header.to_lower().begins_with("peerloom-version:"):
				download["version"] = header.get_slice(":", 1).strip_edges()
		return download
	var failure := {"error": "failed", "message": "HTTP status %d" % reply[1]}
	return _parse(reply[3].get_string_from_utf8(), failure)


# The arguments of HTTPRequest's signal, or nothing if the request could not start.
func _exchange(method: HTTPClient.Method, path: String, body: Variant, wait: float) -> Array:
	var http := HTTPRequest.new()
	http.timeout = wait + 30.0
	add_child(http)
	var headers := PackedStringArray(["Content-Type: application/json"])
	headers.append("Authorization: Bearer " + _api["token"])
	var text := "" if body == null else JSON.stringify(body, "", false, true)  # Full precision.
	var reply := []
	if http.request(_api["url"] + path, headers, method, text) == OK:
		reply = await http.request_completed
	http.queue_free()
	return reply


# A request that is sent twice counts once, because of its sequence number.
func _send() -> void:
	_sending = true
	for _count in range(_queue.size()):
		if _queue.is_empty():
			break
		var entry: QueuedRequest = _queue[0]
		entry.sent = true
		var answer: Dictionary = await request(entry.method, entry.path, entry.body)
		if answer.get("error", "") == "unreachable":
			break
		if answer.has("error") and _queue.has(entry):
			dropped += entry.body.get("samples", []).size()
			push_error("Peerloom: " + answer["message"])
		_queue.erase(entry)
	_sending = false


func _enqueue(method: HTTPClient.Method, path: String, body: Dictionary) -> QueuedRequest:
	var entry := QueuedRequest.new()
	entry.method = method
	entry.path = path
	entry.body = body
	_queue.append(entry)
	return entry


# The request that takes this episode's next sample, or null if that must be dropped.
func _open_request(opened: Dictionary) -> QueuedRequest:
	if _refused:
		return null
	for index in range(_queue.size() - 1, -1, -1):
		var entry: QueuedRequest = _queue[index]
		if not entry.body.has("episode"):
			break  # A sample must not overtake a change of consent or of version.
		if entry.body["episode"] == opened["episode"]:
			if not entry.sent and entry.body["samples"].size() < SAMPLES_PER_REQUEST:
				return entry
			break
	if _queue.size() >= REQUESTS_MAX:
		opened["episode"] = _random_name()  # So that no episode has a gap.
		return null
	opened["sequence"] += 1
	var body := opened.duplicate()
	body["samples"] = []
	body["versions"] = _versions.duplicate()
	return _enqueue(HTTPClient.METHOD_POST, "/v1/record", body)


func _after_queue(
	method: HTTPClient.Method, path: String, body: Variant, timeout: float
) -> Dictionary:
	var deadline_ms := Time.get_ticks_msec() + int(timeout * 1000)
	var last: QueuedRequest = null if _queue.is_empty() else _queue.back()
	await get_tree().process_frame
	while _queue.has(last):
		if Time.get_ticks_msec() > deadline_ms:
			return _unreachable()
		await get_tree().process_frame
	return await request(method, path, body, timeout)


func _unreachable() -> Dictionary:
	return {"error": "unreachable", "message": "the daemon does not answer"}


func _random_name() -> String:
	return Crypto.new().generate_random_bytes(16).hex_encode()


func _parse(text: String, otherwise: Dictionary) -> Dictionary:
	var json := JSON.new()
	return json.data if json.parse(text) == OK and json.data is Dictionary else otherwise


# A copy that JSON can hold.
func _plain(value: Variant) -> Variant:
	var copy: Variant = value
	match typeof(value):
		TYPE_DICTIONARY:
			copy = {}
			for key in value:
				copy[key] = _plain(value[key])
		TYPE_PACKED_BYTE_ARRAY:
			copy = Marshalls.raw_to_base64(value)
		TYPE_VECTOR2, TYPE_VECTOR2I:
			copy = [value.x, value.y]
		TYPE_VECTOR3, TYPE_VECTOR3I:
			copy = [value.x, value.y, value.z]
		TYPE_VECTOR4, TYPE_VECTOR4I, TYPE_QUATERNION:
			copy = [value.x, value.y, value.z, value.w]
		_:
			if typeof(value) >= TYPE_ARRAY:  # The packed arrays come after it.
				copy = []
				for item in value:
					copy.append(_plain(item))
	return copy
