@tool
extends EditorPlugin
## Makes the client available to every script as `Peerloom`.


func _enable_plugin() -> void:
	add_autoload_singleton("Peerloom", "res://addons/peerloom/peerloom.gd")


func _disable_plugin() -> void:
	remove_autoload_singleton("Peerloom")
