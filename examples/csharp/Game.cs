// Records a player who chases a target, then waits for a model and asks it to do the same.
// The project file is ../godot/peerloom.toml.
//
//   mcs -r:System.Net.Http -r:Newtonsoft.Json.dll Game.cs Peerloom.cs && PEERLOOM_HOME=game mono Game.exe
using System;
using System.Threading.Tasks;
using Peerloom;

static class Game
{
    static void Main() { Play().GetAwaiter().GetResult(); }

    static async Task Play()
    {
        using (var peerloom = new Client(Environment.GetEnvironmentVariable("PEERLOOM_HOME")))
        {
            peerloom.Refused += error => Console.Error.WriteLine(error.Message);
            var daemon = Environment.GetEnvironmentVariable("PEERLOOM_MICRO");
            if (daemon != null) peerloom.Launch(daemon, Environment.GetEnvironmentVariable("PEERLOOM_NETWORK"));
            for (var tries = 0; !await Consent(peerloom); tries++)
            {
                if (tries == 600) throw new TimeoutException("the daemon did not start");
                await Task.Delay(200);
            }
            var known = await peerloom.WaitForVersion("chaser", timeout: 0);

            var dice = new Random(1);
            for (var round = 0; round < 20; round++)
            {
                var episode = peerloom.Begin("chase");
                for (var step = 0; step < 100; step++)
                {
                    var target = new[] { (float)dice.NextDouble() * 2 - 1, (float)dice.NextDouble() * 2 - 1 };
                    peerloom.Record(episode, new { target, move = target[0] > 0 ? 1 : 0 });
                }
                peerloom.End(episode, new { caught = true });
            }
            Console.WriteLine("flushed " + await peerloom.Flush(120));

            Console.WriteLine("version " + await peerloom.WaitForVersion("chaser", known, 180));
            var outputs = await peerloom.Infer("chaser", new { target = new[] { 0.9f, 0f } });
            Console.WriteLine("move " + (outputs == null ? "by the fallback" : outputs["move"].ToString()));
            var onnx = await peerloom.FetchOnnxFile("chaser");
            Console.WriteLine("onnx " + onnx.Bytes.Length + " " + onnx.Version);
        }
    }

    // A real game asks the player first. False while the daemon is still starting.
    static async Task<bool> Consent(Client peerloom)
    {
        try { return (bool)(await peerloom.SetConsent(true))["consent"]; }
        catch (PeerloomException) { return false; }
    }
}
