//! Debian's game servers and clients, started so that they call nobody.
//!
//! Run them only in a namespace that has no route out. Here their master servers are turned off, and so is name service.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use crate::{Namespace, Process};

/// Debian keeps games out of root's path.
const PROGRAMS: &str = "/usr/games";

/// The password of each server's remote console.
pub const PASSWORD: &str = "secret";

/// A folder that games have as their home, in place of the user's.
pub struct Home(PathBuf);

impl Home {
    /// Writes the settings that keep games offline into a folder.
    pub fn new(folder: &Path) -> io::Result<Self> {
        fs::write(folder.join("nsswitch.conf"), "passwd: files\nhosts: files\n")?;

        let no_masters: String = (1..=5).map(|number| format!("set sv_master{number} \"\"\n")).collect();
        fs::create_dir_all(folder.join(".openarena/baseoa"))?;
        fs::write(folder.join(".openarena/baseoa/autoexec.cfg"), no_masters)?;

        let masters: String = (1..=4).map(|number| format!("master{number}.teeworlds.com 127.0.0.1:8283\n")).collect();
        fs::write(folder.join("masters.cfg"), masters)?;
        let data =
            "add_path $CURRENTDIR\nadd_path /usr/share/games/teeworlds/data\nadd_path /usr/share/games/ddnet/data\n";
        fs::write(folder.join("storage.cfg"), data)?;
        Ok(Self(folder.to_owned()))
    }

    /// Prepares a command that runs `words` from this home. It keeps its process id throughout.
    pub fn command(&self, namespace: &Namespace, words: &[String]) -> Command {
        let mut command = namespace.command("unshare");
        command.args(["--mount", "sh", "-ec", r#"mount --bind nsswitch.conf /etc/nsswitch.conf; exec "$@""#, "sh"]);
        command.args(words).current_dir(&self.0).env("HOME", &self.0);
        command.env_remove("XDG_DATA_HOME").env_remove("XDG_CONFIG_HOME");
        command.env("PATH", format!("{}:{PROGRAMS}", env::var("PATH").unwrap_or_default()));
        command.envs([("DISPLAY", ":9"), ("SDL_AUDIODRIVER", "dummy"), ("LP_NUM_THREADS", "0")]);
        command
    }

    /// Starts a client, and the X server that it draws on. That has only an abstract socket, which stays in the namespace.
    pub fn start_client(&self, namespace: &Namespace, words: &[String]) -> io::Result<[Process; 2]> {
        let mut xvfb = namespace.command("Xvfb");
        xvfb.args([":9", "-screen", "0", "320x240x24", "-nolock", "-nolisten", "unix", "-displayfd", "1"]);
        let screen = Process::spawn(xvfb)?;
        screen.wait_for_output("9\n")?;
        Ok([Process::spawn(self.command(namespace, words))?, screen])
    }
}

fn words(line: &str) -> Vec<String> {
    line.split(' ').map(str::to_owned).collect()
}

/// Returns the command of an OpenArena server. It prints `InitGame` once it serves, and `ClientBegin` for each player.
pub fn openarena_server(port: u16) -> Vec<String> {
    words(&format!(
        "openarena-server +set dedicated 1 +set net_port {port} +set net_port6 {port} +set rconPassword {PASSWORD} \
         +set bot_enable 0 +set showdrop 1 +map oa_dm1"
    ))
}

/// Returns the command of an OpenArena client that draws nothing.
pub fn openarena_client(server: SocketAddr) -> Vec<String> {
    words(&format!(
        "openarena +set cl_renderer opengl1 +set cl_motd 0 +set r_norefresh 1 +set r_mode 0 +set r_picmip 8 \
         +set s_initsound 0 +set com_maxfps 30 +set com_introplayed 1 +set showdrop 1 +connect {server}"
    ))
}

/// Returns a request that needs no connection, for a server on the Quake 3 engine.
pub fn quake_request(text: &str) -> Vec<u8> {
    [b"\xff\xff\xff\xff", text.as_bytes()].concat()
}

/// Returns the command of a server on the Teeworlds engine. Its console is on the TCP port of the same number.
pub fn teeworlds_server(program: &str, port: u16, settings: &str) -> Vec<String> {
    let console = format!("ec_bindaddr \"\"; ec_port {port}; ec_password {PASSWORD}");
    [words(&format!("stdbuf -oL {program}")), vec![format!("sv_register 0; sv_port {port}; {console}; {settings}")]]
        .concat()
}

/// Returns the command of a Teeworlds client that draws little.
pub fn teeworlds_client(server: SocketAddr) -> Vec<String> {
    let settings = "cl_version_server 127.0.0.1; cl_show_welcome 0; snd_enable 0; gfx_fullscreen 0; gfx_screen_width 320; \
                    gfx_screen_height 240; gfx_limitfps 1; gfx_maxfps 30; cl_cpu_throttle 20; cl_show_menu_map 0";
    vec!["teeworlds".into(), settings.into(), format!("connect {server}")]
}
