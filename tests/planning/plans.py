from dataclasses import replace

from flux2_te.config.run_settings import GpuMemory
from flux2_te.planning.needs import Files
from flux2_te.planning.plan import make_plan


def plan_of(options, machine, config, recipe, prompts=None, files=None, tables=0, offloads=False):
    """Plans for a recipe with no checkpoint. With `tables`, it generates up to the length."""
    settings = options.run_settings()
    if offloads:
        settings = replace(settings, gpu_memory=GpuMemory(offloads=True))
    workload = recipe.workload(options.length_for(recipe), prompts)
    if tables:
        workload = replace(workload, context=workload.rows, sequences=prompts)
    files = replace(files or Files(), have_own_head=tables == 2)
    return make_plan(settings, machine, config, workload, files)
