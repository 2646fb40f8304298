"""How `--help` shows a command's flags: in groups, by their purpose."""

from typing import Any

from typer.core import TyperCommand

_GROUPS = {  # a flag that is in none of them is listed last
    "Input": "file trainer_config trigger on_long",
    "How to read the input": "input_format column id_column header_line delimiter encoding "
    "caption_ext",
    "Output": "output format arch dtype as_json json_path plot dry_run overwrite prune check",
    "Writing": "system temperature top_k top_p min_p repetition_penalty presence_penalty seed "
    "max_new_tokens",
    "Model": "model shape tokenizer recipe layers max_length pad_side",
    "Speed and memory": "device precision gpu_memory max_memory batch_size backend workers "
    "ray_address idle_unload",
    "Access": "host port no_key allow_host",
}


def examples(*commands: str) -> str:
    """The end of a command's help. `\\b` keeps typer from joining its lines."""
    return "\n".join(["\b", "Examples:", *(f"  flux2-te {command}" for command in commands)])


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        params = {param.name: param for param in self.get_params(ctx)}
        arguments = [name for name, param in params.items() if param.param_type_name == "argument"]
        groups = {"Arguments": arguments, **{k: v.split() for k, v in _GROUPS.items()}}
        for title, names in (*groups.items(), ("Other", list(params))):
            records = [params.pop(name).get_help_record(ctx) for name in names if name in params]
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
