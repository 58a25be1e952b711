"""Programs for a folder of commands."""


def put_script(folder, name, body, interpreter="/bin/sh"):
    (path := folder / name).write_text(f"#!{interpreter}\n{body}\n")
    path.chmod(0o755)
    return path
