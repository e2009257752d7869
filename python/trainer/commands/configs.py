from trainer.config.load import find_config, shipped_configs
from trainer.files import read_text


def show_configs(name: str | None) -> None:
    if name:
        print(read_text(find_config(name)), end="")
        return
    for shipped, path in shipped_configs().items():
        summary = read_text(path).partition("\n")[0].removeprefix("# ")
        print(f"{shipped:<28}{summary}")
