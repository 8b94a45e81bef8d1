using Peerloom;
using Peerloom.Streams;
using UnityEngine;

/// <summary>Records a player who chases a target, and follows the model that learns from them.</summary>
public class Chase : MonoBehaviour
{
    /// <summary>Raised with the path of an .onnx file to load, or with null when the scripted bot should play.</summary>
    public event System.Action<string> ModelChanged;

    readonly float[] target = new float[2];
    Node node;
    Model chaser;
    Episode episode;

    // Unlike Start, OnEnable runs again after the editor has reloaded scripts.
    void OnEnable()
    {
        node = new Node(new NodeOptions
        {
            Network = Application.streamingAssetsPath + "/network.json",
            Sidecar = "peerloom",
            Home = Application.persistentDataPath + "/peerloom",
            Consent = PlayerPrefs.GetInt("share-play", 0) == 1,
        });
        chaser = node.Follow("chaser", "target:float32[2]", "move");
        episode = node.Begin(ChaseSample.Stream);
    }

    void OnDisable() => node?.Close();

    void Update()
    {
        if (chaser == null || !chaser.Poll()) return;
        ModelChanged?.Invoke(chaser.Path);
        chaser.Use(chaser.Version);
    }

    /// <summary>For the consent dialog's toggle.</summary>
    public void SetConsent(bool given)
    {
        PlayerPrefs.SetInt("share-play", given ? 1 : 0);
        PlayerPrefs.Save();
        node.SetConsent(given);
    }

    /// <summary>For a "delete my data" button.</summary>
    public void Forget() => node.Forget();

    public void OnMove(float targetX, float targetY, bool right)
    {
        target[0] = targetX;
        target[1] = targetY;
        episode.Record(new ChaseSample { Target = target, Move = (byte)(right ? 1 : 0) });
    }

    public void OnRoundOver(bool caught)
    {
        episode.Outcome(new ChaseOutcome { Caught = caught });
        episode.End();
        episode = node.Begin(ChaseSample.Stream);
    }
}
