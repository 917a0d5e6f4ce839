from hjbkit.cli import app

app(prog_name="hjbkit")
