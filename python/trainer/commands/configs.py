from trainer.config.load import PACKAGE, find_config
from trainer.io.files import read_text

# These formats have no comments, so their first line cannot say what they are.
_SUMMARIES = {
    "omnivoice_train": "OmniVoice's own training JSON. Add data_config=FILE.",
    "verl_offline_dpo": "verl-omni's arguments for offline DPO, to put on the command line.",
    "vortex": "Vortex's own settings. Add model_name_or_path=MODEL train_files=FILE.",
}


def show_configs(name: str | None) -> None:
    folder = PACKAGE / "configs"
    paths = [*sorted(folder.glob("*.*")), *sorted(folder.glob("launch/*"))]
    shipped = {path.stem: path for path in paths}
    if name:
        print(read_text(shipped.get(name) or find_config(name)), end="")
        return
    for stem, path in shipped.items():
        comments = (line[2:] for line in read_text(path).splitlines() if line.startswith("# "))
        print(f"{stem:<28}{_SUMMARIES.get(stem) or next(comments, '')}")
