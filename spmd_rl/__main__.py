from spmd_rl.cli import app

if __name__ == "__main__":
    app(prog_name="spmd_rl")
